"""Puts a pose model's predictions into the order of a set's keypoints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine.structures import BaseDataElement

from ..common.samples import change_samples


@dataclass(frozen=True)
class KeypointSelection:
    """Takes the keypoints at ``places``, in that order, of the model's ``count``."""

    places: Sequence[int]
    count: int

    def __call__(self, data: object) -> Any:
        """Return a copy of a model's outputs with those keypoints alone."""
        return change_samples(data, self._new_fields, 'pred_')

    def _new_fields(self, sample: BaseDataElement) -> dict[str, Any]:
        new = {}
        for key in {'gt_instances', 'pred_instances'} & set(sample.keys()):
            fields = sample.get(key).items()
            points = {k: self._take(k, v) for k, v in fields if 'keypoint' in k}
            new[key] = sample.get(key).new()  # with its boxes and head sizes
            new[key].set_data(points)
        if 'pred_fields' in sample:
            maps = sample.pred_fields.items()
            taken = {k: v[list(self.places)] for k, v in maps if len(v) == self.count}
            new['pred_fields'] = sample.pred_fields.new(**taken)
        return new

    def _take(self, key: str, values: Any) -> Any:
        if np.ndim(values) < 2:
            return values
        values = values[:, list(self.places)]
        has_weights = key == 'keypoints_visible' and values.ndim == 3
        return values[..., 0] if has_weights else values
