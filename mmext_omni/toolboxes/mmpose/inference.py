"""How a pose model is given a single image."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from ...utils.patching import overriding
from ...utils.settings import Settings
from ..common.inference import ImageInput, Shape


class PoseInput(ImageInput):
    """A top-down model takes the whole image as its one box."""

    locates = True
    takes_any_image = False

    def fields(self, shape: Shape, metainfo: Settings) -> dict[str, Any]:
        box = np.array([[0, 0, shape[1], shape[0]]], np.float32)
        return dict(metainfo, bbox=box, bbox_score=np.ones(1, np.float32))

    def showing_truth(self, transforms: Iterable[Any]) -> ExitStack:
        # Otherwise a sample has only the keypoints from before its crop.
        stack = ExitStack()
        for step in transforms:
            if hasattr(step, 'pack_transformed'):
                stack.enter_context(overriding(step, pack_transformed=True))
        return stack
