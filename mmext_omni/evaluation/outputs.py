"""Splits a model's outputs into results and losses, and averages the losses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object
from mmengine.structures import BaseDataElement

from ..utils.tensors import map_tensors


def per_sample(outputs: Any) -> list[Any]:
    """Split a batch's outputs into one result for each sample.

    >>> per_sample(dict(score=np.array([1, 2]), path=['a', 'b']))[1]['path']
    'b'
    """
    if isinstance(outputs, Mapping):
        columns = map(per_sample, outputs.values())
        return [dict(zip(outputs, row)) for row in zip(*columns)]
    if isinstance(outputs, tuple) and all(
        isinstance(part, (torch.Tensor, np.ndarray, list)) for part in outputs
    ):
        return list(zip(*map(per_sample, outputs)))  # such as features by stage
    return list(outputs)


def per_sample_on_cpu(outputs: object) -> list[Any]:
    """Return one result for each sample, copied to the CPU.

    Without the copy, pickling a row of a tensor would pickle the whole tensor.
    """
    return map_tensors(per_sample(outputs), lambda tensor: tensor.to('cpu', copy=True))


def split_off_losses(outputs: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return the predictions, and any losses that come with them.

    mmengine lets predictions end with an element that holds only ``loss``.
    """
    last = outputs[-1] if isinstance(outputs, (list, tuple)) and outputs else None
    if isinstance(last, BaseDataElement) and last.keys() == ['loss']:
        return outputs[:-1], last.loss
    return outputs, {}


class LossMeans:
    """Means of batch losses over all samples and ranks."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, losses: Mapping[str, Any], samples: int) -> None:
        """Add the losses of a batch that has ``samples`` samples."""
        for key, loss in losses.items():
            values = loss if isinstance(loss, list) else [loss]
            for value in values:
                self._sums[key] += samples * float(value), samples

    def gather(self) -> dict[str, float]:
        """Return the mean of each loss over all ranks. A collective."""
        totals: dict[str, Any] = defaultdict(float)
        for sums in all_gather_object(dict(self._sums)):
            for key, pair in sums.items():
                totals[key] += pair
        return {key: float(total / count) for key, (total, count) in totals.items()}
