"""How a toolbox's model is given an image that no dataset holds."""

from __future__ import annotations

from typing import Any

from mmengine.structures import BaseDataElement

from ...utils.settings import Settings

#: A height and a width.
Shape = tuple[int, int]


class ImageInput:
    """For a model whose result has no place in the image, such as a classifier's.

    Attributes:
        locates: Whether results have places, which the model traces back to the image.
        takes_any_image: Whether it can run on an image that another toolbox has scaled.
    """

    locates = False
    takes_any_image = True

    def fields(self, shape: Shape, metainfo: Settings) -> dict[str, Any]:
        """Return what a dataset's row would hold, besides the image."""
        return {}

    def note_padding(self, sample: BaseDataElement, image: Shape, whole: Shape) -> None:
        """Say in ``sample`` that the ``image`` is the top left of a ``whole`` input."""
