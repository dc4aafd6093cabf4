"""Tells a dataset's code which shard of a stream it should read."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.dist import get_dist_info, is_distributed
from torch.utils.data import get_worker_info

from ..distributed.collectives import Ranks

# The rank and world size that a loader has fixed for its dataset's code.
_ranks: Ranks | None = None


def worker_shard() -> tuple[int, int]:
    """Return this process's ``(index, count)`` among all ranks and their workers.

    Call it in an iterable dataset's ``__iter__``, to read one slice of a table:

    >>> index, count = worker_shard()
    >>> list(range(4))[index::count]
    [0, 1, 2, 3]
    """
    rank, world_size = _ranks or get_dist_info()
    worker = get_worker_info()
    if worker is None:
        return rank, world_size
    if _ranks is None and not is_distributed():
        # A spawned worker of someone else's loader inherits only the environment.
        rank = int(os.environ.get('RANK', 0))
        world_size = int(os.environ.get('WORLD_SIZE', 1))
    return rank * worker.num_workers + worker.id, world_size * worker.num_workers


def set_ranks(ranks: Ranks | None) -> None:
    """Fix the rank and world size for ``worker_shard``."""
    global _ranks
    _ranks = ranks


@contextmanager
def using_ranks(ranks: Ranks) -> Iterator[None]:
    """Apply ``set_ranks`` in a ``with`` block, for a dataset read in this process."""
    previous = _ranks
    set_ranks(ranks)
    try:
        yield
    finally:
        set_ranks(previous)
