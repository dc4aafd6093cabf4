"""Small collectives: a number or flags over all ranks, and errors raised on all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from mmengine.dist import all_gather_object, all_reduce

from ..utils.errors import ConfigError

#: A process's rank, and the world size.
Ranks = tuple[int, int]


def across_ranks(value: int, op: str) -> int:
    """Return the ``'min'``, ``'max'`` or ``'sum'`` of every rank's ``value``."""
    tensor = torch.tensor(value, dtype=torch.int64)
    all_reduce(tensor, op)
    return int(tensor)


def on_any_rank(flags: Sequence[bool]) -> list[bool]:
    """Return, for each of ``flags``, whether any rank has set it."""
    tensor = torch.tensor(flags, dtype=torch.int64)
    all_reduce(tensor, 'max')
    return tensor.bool().tolist()


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise a ``ConfigError`` on all ranks if the context does on any. A collective."""
    local_error = None
    try:
        yield
    except ConfigError as error:
        local_error = error
    local_message = None if local_error is None else str(local_error)
    if messages := list(filter(None, all_gather_object(local_message))):
        raise local_error or ConfigError(messages[0])
