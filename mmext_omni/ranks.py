"""Questions that only all ranks together can answer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mmengine.dist import all_reduce

#: A process's rank, and the world size.
Ranks = tuple[int, int]


def across_ranks(value: int, op: str) -> int:
    """The ``'min'``, ``'max'`` or ``'sum'`` of every rank's ``value``."""
    tensor = torch.tensor(value, dtype=torch.int64)
    all_reduce(tensor, op)
    return int(tensor)


def on_any_rank(flags: Sequence[bool]) -> list[bool]:
    """For each of ``flags``, whether some rank has set it."""
    tensor = torch.tensor(flags, dtype=torch.int64)
    all_reduce(tensor, 'max')
    return tensor.bool().tolist()
