"""How a detector is given a single image."""

from __future__ import annotations

from typing import Any

from mmengine.structures import BaseDataElement

from ...utils.settings import Settings
from ..common.inference import ImageInput, Shape


class DetectorInput(ImageInput):
    """Its boxes are scaled back by ``scale_factor``, whatever the padding."""

    locates = True

    def fields(self, shape: Shape, metainfo: Settings) -> dict[str, Any]:
        names = tuple(metainfo.get('classes', ()))  # for a model that takes a prompt
        return dict(img_id=0, text=names, custom_entities=True)

    def note_padding(self, sample: BaseDataElement, image: Shape, whole: Shape) -> None:
        factor = sample.get('scale_factor', (1.0, 1.0))
        sample.set_metainfo(
            dict(batch_input_shape=whole, pad_shape=whole, scale_factor=factor)
        )
