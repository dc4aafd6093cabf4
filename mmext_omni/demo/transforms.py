"""The two transforms that the demo needs besides mmcv's own."""

from __future__ import annotations

from typing import Any

import mmcv
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS


@TRANSFORMS.register_module()
class RandomShift(BaseTransform):
    """Shifts the image sideways by up to ``pixels``."""

    def __init__(self, pixels: float) -> None:
        self.pixels = pixels

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        offset = np.random.uniform(-self.pixels, self.pixels)
        results['img'] = mmcv.imtranslate(results['img'], offset)
        return results


@TRANSFORMS.register_module()
class PackDigit(BaseTransform):
    """Keeps the image and the label, under the names that the models take."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return dict(inputs=torch.tensor(results['img']), labels=results['gt_label'])
