"""Single passes of one source, for ``build_dataloader``, evaluation and hooks."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from ..planning.plan import SinglePass
from ..seeding import preserve_generators
from ..sources.source import IndexedSource, IterableSource, Source
from .bad_rows import BadRows
from .feed import Feed, Seats
from .pool import RequestPool
from .prefetch import prefetch
from .sharing import SharedPool, SharedPools
from .stream import Stream
from .worker_ranks import acting_as


class Passes:
    """Loads as training does, and keeps persistent workers from pass to pass.

    Args:
        pools: Where it shares those with other sources, if it does.
    """

    def __init__(self, pools: SharedPools | None = None) -> None:
        self._pools = pools or SharedPools()
        #: The pool that it has joined, and the source as that has it.
        self._joined: tuple[SharedPool, IndexedSource] | None = None
        self._stream: Stream | None = None
        self._bad_rows: dict[str, BadRows] = {}

    def read(self, source: Source, pass_index: int) -> Iterator[object]:
        """The batches of one pass. ``source`` must be the same at each call."""
        if isinstance(source, IndexedSource):
            return self._read_rows(source, pass_index)
        if not (self._stream and getattr(source.loader, 'persistent_workers', False)):
            self._stream = Stream(source)
        if isinstance(source, IterableSource):
            return prefetch(self._stream.open(pass_index), source.device)
        return iter(source.loader)  # its epoch is its owner's affair

    def close(self) -> None:
        """End any persistent workers. The next pass starts new ones."""
        joined, stream = self._joined, self._stream
        self._joined = self._stream = None
        if joined is not None:
            joined[0].leave(joined[1])
        if stream is not None:
            stream.close()

    def _read_rows(self, source: IndexedSource, pass_index: int) -> Iterator[object]:
        feed = Feed(plan := SinglePass(source, pass_index))
        self._bad_rows = feed.bad_rows = self._bad_rows or feed.bad_rows
        try:
            while True:
                if source.loader.persistent_workers:  # which may restart at any batch
                    feed.load_through(*self._seated(source, plan.worker_seed))
                # Planning seeds the generators, as does loading without workers.
                with acting_as(source.ranks), preserve_generators():
                    steps = list(feed.begin(sys.maxsize))
                if not steps:
                    return
                feed.commit()
                yield from steps.pop().batches
        finally:
            feed.close()

    def _seated(self, source: IndexedSource, seed: int) -> tuple[RequestPool, Seats]:
        self._joined = self._joined or (self._pools.fit_for(source), source)
        pool, seat = self._joined[0].running(self._joined[1], seed)
        return pool, {source.name: seat}
