"""Start-up questions that only all ranks together can answer."""

from __future__ import annotations

import torch
from mmengine.dist import all_reduce


def across_ranks(value: int, op: str) -> int:
    """The ``'min'``, ``'max'`` or ``'sum'`` of every rank's ``value``."""
    tensor = torch.tensor(value, dtype=torch.int64)
    all_reduce(tensor, op)
    return int(tensor)
