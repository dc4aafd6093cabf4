"""Persistent workers for sources that are read one after another, as sets are."""

from __future__ import annotations

from ..compat.dataloader import worker_options
from ..settings import Settings
from ..sources.source import IndexedSource
from .pool import RequestPool


class SharedPool:
    """A pool that starts when it is needed, with all sources that have joined."""

    def __init__(self, options: Settings) -> None:
        self.options = options
        self._sources: list[IndexedSource] = []
        self._pool: RequestPool | None = None

    def join(self, source: IndexedSource) -> int:
        """Give ``source`` a seat."""
        self.close()  # only new processes would have it
        self._sources.append(source)
        return len(self._sources) - 1

    def running(self, seed: int) -> RequestPool:
        """The pool, started under ``seed`` if it has to be."""
        if self._pool is None:
            ranks = self._sources[0].ranks
            self._pool = RequestPool(self._sources, ranks, seed, self.options)
        return self._pool

    def close(self) -> None:
        """End the workers, until the pool is needed again."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()


class SharedPools:
    """One pool for each choice of worker settings."""

    def __init__(self) -> None:
        self._pools: list[SharedPool] = []

    def fit_for(self, source: IndexedSource) -> SharedPool:
        """The one that has the settings of ``source``."""
        options = worker_options(source.loader)
        for pool in self._pools:
            if pool.options == options:
                return pool
        self._pools.append(SharedPool(options))
        return self._pools[-1]
