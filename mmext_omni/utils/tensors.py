"""Helpers for the tensors in batches, outputs and metrics."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement
from mmengine.utils import apply_to
from torch import Tensor

#: Below this, a copy to a GPU takes less time than it takes to set one up.
_LARGE_BYTES = 64 * 1024


def map_tensors(data: object, convert: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of ``data``, in the same containers, with each tensor converted."""

    def visit(item: Tensor | BaseDataElement | Mapping[str, object]) -> object:
        if isinstance(item, Tensor):
            return convert(item)
        values = map_tensors(dict(item.items()), convert)
        if isinstance(item, BaseDataElement):
            return item.new(**values)
        mapping = copy.copy(item) if isinstance(item, MutableMapping) else {}
        mapping.update(values)
        return mapping

    # `apply_to` itself looks inside dicts, lists and tuples.
    return apply_to(
        data, lambda item: isinstance(item, (Tensor, BaseDataElement, Mapping)), visit
    )


def map_large_tensors(data: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Do as ``map_tensors``, but pass over the parts of ``data`` that are small.

    A list is judged by its first item, so that its length costs nothing.
    """
    if not _has_large_tensor(data):
        return data
    if isinstance(data, MutableMapping):
        mapping = copy.copy(data)
        mapping.update({k: map_large_tensors(v, convert) for k, v in data.items()})
        return mapping
    return map_tensors(data, convert)


def _has_large_tensor(data: object) -> bool:
    if isinstance(data, Tensor):
        return data.numel() * data.element_size() >= _LARGE_BYTES
    if isinstance(data, (Mapping, BaseDataElement)):
        return any(map(_has_large_tensor, data.values()))
    return isinstance(data, (list, tuple)) and any(map(_has_large_tensor, data[:1]))


def as_scalar(value: object) -> float | None:
    """Return ``value`` as a Python number, or ``None`` if it is no single number."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        value = value.item() if math.prod(value.shape) == 1 else None
    return value if isinstance(value, (int, float)) else None


def scalars_of(metrics: Mapping[str, object]) -> dict[str, float]:
    """Return the ``metrics`` that are single numbers, as Python numbers."""
    numbers = {key: as_scalar(value) for key, value in metrics.items()}
    return {key: number for key, number in numbers.items() if number is not None}
