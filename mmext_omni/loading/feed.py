"""Runs the plan through the pool, and moves its cursor as batches are taken."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..hashing import derive_key
from .indexed import IndexedSource
from .plan import Iteration, Plan
from .pool import RequestPool, WorkerSetup, pool_options
from .prefetch import prefetch
from .reader import Draw, Fetcher
from .source import Source
from .tagging import tag_batch


class Step(NamedTuple):
    """A step's sources, with a batch for each, or one for all if concatenated."""

    sources: Sequence[str]
    batches: Sequence[Any]


class Feed:
    """Supplies each iteration's steps. Changes take effect between iterations.

    Args:
        plan: What to load.
        options: The pool's DataLoader arguments.
        source_key: Where to write the source's name in a batch, if anywhere.
        device: Where to prefetch batches to, if anywhere.
    """

    def __init__(
        self,
        plan: Plan,
        options: Mapping[str, Any],
        source_key: str | None,
        device: Any,
    ) -> None:
        self.plan = plan
        self.options = options
        self.source_key = source_key
        self._device = device
        self._pool: RequestPool | None = None
        self._iterations: Iterator[Iteration] | None = None
        self._horizon = 0
        self._must_restart = False
        self._new_main: Source | None = None
        self._begun = 0

    @property
    def is_persistent(self) -> bool:
        return bool(self.options.get('persistent_workers'))

    @property
    def main(self) -> Source:
        """The main source of the next iteration."""
        return self._new_main or self.plan.main

    @property
    def next_iteration_number(self) -> int:
        """The first iteration that a change made now can affect."""
        return max(self._begun, self.plan.iteration)

    def start(self, seed: int) -> None:
        """Go on from the plan's cursor. No worker starts before it is needed."""
        self._begun = 0
        self._seed = seed
        for source in self.plan.sources.values():
            source.start(seed)

    def replan(self) -> None:
        """Throw away what was read ahead."""
        self._iterations = None

    def restart_workers(self) -> None:
        """Load the next iteration in new processes."""
        self._must_restart = True

    def replace_main(self, source: Source) -> None:
        """Use ``source`` as main from the next iteration, on a new pass."""
        self.plan.check_fits(source)
        self._new_main = source

    def next_iteration(self, horizon: int) -> Iterator[Step]:
        """The steps of the iteration at the cursor, read ahead up to ``horizon``."""
        self._apply_changes()
        if self._iterations is None or horizon != self._horizon:
            self._iterations = self._read_ahead(horizon)
        iteration = next(self._iterations)
        self._begun = self.plan.iteration + 1
        for draws in iteration.steps:
            yield self._take(draws)
        self.plan.finish(iteration)

    def close_pool(self) -> None:
        """End the pool's workers. Streams keep theirs, and their place."""
        pool, self._pool, self._iterations = self._pool, None, None
        self._answers: Iterator[Any] = iter(())
        if pool is not None:
            pool.close()

    def close(self) -> None:
        """End every worker."""
        self.close_pool()
        for source in self.plan.sources.values():
            source.close()

    def _apply_changes(self) -> None:
        if self._new_main is not None:
            new, old, self._new_main = self._new_main, self.plan.main, None
            self.close_pool()
            old.close()
            new.position = old.position
            new.position.begin_new_pass()
            new.start(self._seed)
            self.plan.sources[old.name] = new
            if isinstance(new, IndexedSource):
                self.options = pool_options(new.loader)
        if self._must_restart:
            self._must_restart = False
            self.close_pool()
            for source in self.plan.sources.values():
                source.restart()

    def _read_ahead(self, horizon: int) -> Iterator[Iteration]:
        self._pool = self._pool or self._make_pool()
        self._horizon = horizon
        iterations, ahead = itertools.tee(self.plan.upcoming(horizon))
        requests = (draws for iteration in ahead for draws in iteration.steps)
        self._answers = prefetch(self._pool.load(requests), self._device)
        return iterations

    def _make_pool(self) -> RequestPool:
        sources = [
            s for s in self.plan.sources.values() if isinstance(s, IndexedSource)
        ]
        for source in sources:
            source.restart()
        readers = {source.name: source.reader() for source in sources}
        ranks = self.plan.main.ranks
        return RequestPool(
            Fetcher(readers, concat=self.plan.mix.combine == 'concat'),
            WorkerSetup(ranks, [(s.dataset, s.loader.worker_init_fn) for s in sources]),
            derive_key(self._seed, ranks[0], self.plan.iteration),
            **(self.options if sources else {}),
        )

    def _take(self, draws: Sequence[Draw]) -> Step:
        batches, failures = next(self._answers)
        sources = self.plan.sources
        for failure in failures:
            sources[failure.source].bad_rows.report(failure)
        names = [draw.source for draw in draws]
        tags: Sequence[Any] = names
        if self.plan.mix.combine == 'concat':
            for name in names:
                sources[name].consume(None)
            tags = [[draw.source for draw in draws for _ in draw.rows or ()]]
        else:
            batches = [sources[n].consume(batch) for n, batch in zip(names, batches)]
        if self.source_key is not None:
            batches = [tag_batch(b, self.source_key, t) for b, t in zip(batches, tags)]
        return Step(names, batches)
