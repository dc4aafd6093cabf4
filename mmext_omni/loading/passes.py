"""Single passes of one source, for ``build_dataloader``, evaluation and hooks."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from ..planning.plan import SinglePass
from ..seeding import preserve_generators
from ..sources.source import IndexedSource, IterableSource, Source
from .bad_rows import BadRows
from .feed import Feed
from .sharing import SharedPool, SharedPools
from .stream import Stream
from .workers import acting_as


class Passes:
    """Loads as training does, and keeps persistent workers from pass to pass.

    Args:
        pools: Where it shares those with other sources, if it does.
    """

    def __init__(self, pools: SharedPools | None = None) -> None:
        self._pools = pools or SharedPools()
        self._pool: SharedPool | None = None
        self._seat = 0
        self._stream: Stream | None = None
        self._bad_rows: dict[str, BadRows] = {}

    def expect(self, source: Source) -> None:
        """Take a seat before the shared workers start, which a later one restarts."""
        if self._pool is not None or not isinstance(source, IndexedSource):
            return
        if source.loader.persistent_workers:
            self._pool = self._pools.fit_for(source)
            self._seat = self._pool.join(source)

    def read(self, source: Source, pass_index: int) -> Iterator[object]:
        """The batches of one pass. ``source`` must be the same at each call."""
        if isinstance(source, IndexedSource):
            return self._read_rows(source, pass_index)
        if not (self._stream and getattr(source.loader, 'persistent_workers', False)):
            self._stream = Stream(source)
        if isinstance(source, IterableSource):
            return self._stream.open(pass_index)
        return iter(source.loader)  # its epoch is its owner's affair

    def close(self) -> None:
        """End any persistent workers. The next pass starts new ones."""
        for owner in (self._pool, self._stream):
            if owner is not None:
                owner.close()
        self._stream = None

    def _read_rows(self, source: IndexedSource, pass_index: int) -> Iterator[object]:
        feed = Feed(plan := SinglePass(source, pass_index))
        self._bad_rows = feed.bad_rows = self._bad_rows or feed.bad_rows
        self.expect(source)
        if self._pool is not None:
            pool = self._pool.running(plan.worker_seed)
            feed.load_through(pool, {source.name: self._seat})
        try:
            while True:
                # Planning seeds the generators, as does loading without workers.
                with acting_as(source.ranks), preserve_generators():
                    steps = list(feed.begin(sys.maxsize))
                if not steps:
                    return
                feed.commit()
                yield from steps.pop().batches
        finally:
            feed.close()
