"""How a segmentor is given a single image."""

from __future__ import annotations

from mmengine.structures import BaseDataElement

from ..common.inference import ImageInput, Shape


class SegmentorInput(ImageInput):
    """Its map is stretched over the image, once the padding is cut off."""

    locates = True

    def note_padding(self, sample: BaseDataElement, image: Shape, whole: Shape) -> None:
        margins = 0, whole[1] - image[1], 0, whole[0] - image[0]
        sample.set_metainfo(dict(pad_shape=whole, img_padding_size=margins))
