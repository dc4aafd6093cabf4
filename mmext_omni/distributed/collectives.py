"""Questions that only all ranks together can answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from mmengine.dist import all_gather_object, all_reduce

from ..utils.errors import ConfigError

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


@contextmanager
def failing_together() -> Iterator[None]:
    """A ``ConfigError`` inside, on any rank, is raised on all. A collective."""
    refusal = None
    try:
        yield
    except ConfigError as error:
        refusal = error
    if messages := list(filter(None, all_gather_object(refusal and str(refusal)))):
        raise refusal or ConfigError(messages[0])
