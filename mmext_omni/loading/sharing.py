"""Persistent workers for sources that are read one after another, as sets are."""

from __future__ import annotations

from mmengine.dataset import worker_init_fn

from ..compat.dataloader import worker_options
from ..settings import Settings
from ..sources.source import IndexedSource
from .pool import RequestPool


class SharedPool:
    """A pool that starts when it is needed, with all sources that have joined."""

    def __init__(self, options: Settings) -> None:
        self._options = options
        self._sources: list[IndexedSource] = []
        self._pool: RequestPool | None = None

    def running(self, source: IndexedSource, seed: int) -> tuple[RequestPool, int]:
        """The pool, started under ``seed`` if need be, and the source's seat."""
        if source not in self._sources:
            self._close()  # only new processes would have it, and as it is now
            self._sources.append(source)
        if self._pool is None:
            self._pool = RequestPool(self._sources, source.ranks, seed, self._options)
        return self._pool, self._sources.index(source)

    def leave(self, source: IndexedSource) -> None:
        """End the workers, until the pool is needed again."""
        self._close()
        self._sources = [other for other in self._sources if other is not source]

    def _close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()


class SharedPools:
    """One pool for each choice of worker settings."""

    def __init__(self) -> None:
        self._pools: list[tuple[object, SharedPool]] = []

    def fit_for(self, source: IndexedSource) -> SharedPool:
        """The one that has the settings of ``source``."""
        options, init_fn = worker_options(source.loader), source.loader.worker_init_fn
        only_seeds = getattr(init_fn, 'func', None) is worker_init_fn
        settings = options, None if only_seeds else init_fn
        for known, pool in self._pools:
            if known == settings:
                return pool
        self._pools.append((settings, pool := SharedPool(options)))
        return pool
