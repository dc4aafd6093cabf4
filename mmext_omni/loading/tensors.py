"""Reaches every tensor of a batch, inside data samples too."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from mmengine.structures import BaseDataElement
from mmengine.utils import apply_to
from torch import Tensor


def map_tensors(data: object, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of ``data``, in the same containers, with every tensor converted."""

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
