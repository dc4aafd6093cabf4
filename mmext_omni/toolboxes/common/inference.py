"""How a toolbox's model is given a single image, to predict on it or to draw it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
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

    def showing_truth(
        self, transforms: Iterable[Any]
    ) -> AbstractContextManager[object]:
        """Return a context in which a pipeline packs all that a visualizer needs."""
        return nullcontext()

    def note_padding(self, sample: BaseDataElement, image: Shape, whole: Shape) -> None:
        """Say in ``sample`` that the ``image`` is the top left of a ``whole`` input."""
