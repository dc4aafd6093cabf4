"""Single passes of one source, for ``build_dataloader``, evaluation and hooks."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from ..planning.plan import SinglePass
from ..seeding import preserve_generators
from ..sources.source import IndexedSource, IterableSource, Source
from .bad_rows import BadRows
from .feed import Feed
from .stream import Stream
from .workers import acting_as


class Passes:
    """Loads as training does, and keeps persistent workers from pass to pass."""

    def __init__(self) -> None:
        self._feed: Feed | None = None
        self._stream: Stream | None = None
        self._bad_rows: BadRows | None = None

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
        """End any persistent workers."""
        for owner in (self._feed, self._stream):
            if owner is not None:
                owner.close()
        self._feed = self._stream = None

    def _read_rows(self, source: IndexedSource, pass_index: int) -> Iterator[object]:
        plan = SinglePass(source, pass_index)
        feed = self._feed or Feed(plan)
        feed.plan = plan
        feed.replan()
        self._bad_rows = self._bad_rows or feed.bad_rows[source.name]
        feed.bad_rows[source.name] = self._bad_rows
        self._feed = feed if feed.is_persistent else None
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
            if not feed.is_persistent:
                feed.close()
