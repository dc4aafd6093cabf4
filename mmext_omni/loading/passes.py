"""Single passes of one source, for ``build_dataloader``, evaluation and hooks."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from mmengine.dataset import worker_init_fn

from ..compat.dataloader import worker_options
from ..planning.plan import SinglePass
from ..sources.source import IndexedSource, IterableSource, Source
from ..utils.seeding import preserve_generators
from ..utils.settings import Settings
from .plan_loader import PlanLoader, SourceIndices
from .pool import RequestPool
from .prefetch import prefetch
from .reader import BadRows
from .stream import Stream
from .worker_shard import using_ranks


class PassLoader:
    """Loads as training does, and keeps persistent workers from pass to pass.

    Args:
        pools: The pools to share with other sources. By default it has its own.
    """

    def __init__(self, pools: SharedPools | None = None) -> None:
        self._pools = pools or SharedPools()
        #: The pool that this loader has joined, and the source object that the pool
        #: holds.
        self._joined: tuple[SharedPool, IndexedSource] | None = None
        self._stream: Stream | None = None
        self._bad_rows: dict[str, BadRows] = {}

    def read(self, source: Source, pass_index: int) -> Iterator[object]:
        """Return the batches of one pass. ``source`` must be the same at each call."""
        if isinstance(source, IndexedSource):
            return self._read_rows(source, pass_index)
        if not (self._stream and getattr(source.loader, 'persistent_workers', False)):
            self._stream = Stream(source)
        if isinstance(source, IterableSource):
            return prefetch(self._stream.open(pass_index), source.device)
        return iter(source.loader)  # the loader's owner sets its epoch

    def close(self) -> None:
        """End any persistent workers. The next pass starts new ones."""
        joined, stream = self._joined, self._stream
        self._joined = self._stream = None
        if joined is not None:
            pool, source = joined
            pool.leave(source)
        if stream is not None:
            stream.close()

    def _read_rows(self, source: IndexedSource, pass_index: int) -> Iterator[object]:
        plan = SinglePass(source, pass_index)
        loader = PlanLoader(plan)
        self._bad_rows = loader.bad_rows = self._bad_rows or loader.bad_rows
        try:
            while True:
                if source.loader.persistent_workers:  # which may restart at any batch
                    loader.load_through(*self._join_pool(source, plan.worker_seed))
                # Planning seeds the generators, as does loading without workers.
                with using_ranks(source.ranks), preserve_generators():
                    steps = list(loader.begin(sys.maxsize))
                if not steps:
                    return
                loader.commit()
                yield from steps.pop().batches
        finally:
            loader.close()

    def _join_pool(
        self, source: IndexedSource, seed: int
    ) -> tuple[RequestPool, SourceIndices]:
        self._joined = self._joined or (self._pools.pool_for(source), source)
        shared, member = self._joined
        pool, source_index = shared.ensure_started(member, seed)
        return pool, {source.name: source_index}


class SharedPool:
    """A pool that starts when it is needed, with all sources that have joined."""

    def __init__(self, options: Settings) -> None:
        self._options = options
        self._sources: list[IndexedSource] = []
        self._pool: RequestPool | None = None

    def ensure_started(
        self, source: IndexedSource, seed: int
    ) -> tuple[RequestPool, int]:
        """Return the pool, started under ``seed`` if needed, and the source index."""
        if source not in self._sources:
            self._close()  # only new processes would have it, and as it is now
            self._sources.append(source)
        if self._pool is None:
            self._pool = RequestPool(self._sources, source.ranks, seed, self._options)
        return self._pool, self._sources.index(source)

    def leave(self, source: IndexedSource) -> None:
        """Remove ``source``, and end the workers until the pool is needed again."""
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

    def pool_for(self, source: IndexedSource) -> SharedPool:
        """Return the pool that has the worker settings of ``source``."""
        options, init_fn = worker_options(source.loader), source.loader.worker_init_fn
        only_seeds = getattr(init_fn, 'func', None) is worker_init_fn
        settings = options, None if only_seeds else init_fn
        for known, pool in self._pools:
            if known == settings:
                return pool
        pool = SharedPool(options)
        self._pools.append((settings, pool))
        return pool
