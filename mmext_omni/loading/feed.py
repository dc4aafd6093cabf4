"""Turns a plan's iterations into batches, through one pool of workers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..compat.dataloader import worker_options
from ..mixing.combine import Step
from ..planning.cursor import Position
from ..planning.order import Draw
from ..planning.plan import Iteration, Plan
from ..sources.source import IndexedSource
from .bad_rows import BadRows
from .pool import RequestPool, WorkerSetup
from .prefetch import prefetch
from .reader import Failure, Fetcher, Reader
from .stream import Stream
from .tagging import tag_batch


class Feed:
    """Supplies the steps of the iteration at the plan's cursor.

    Args:
        plan: What to load.
        source_key: Where to write the source's name in a batch, if anywhere.
        device: Where to prefetch batches to. By default main's.
    """

    def __init__(
        self,
        plan: Plan,
        source_key: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self.plan = plan
        self.source_key = source_key
        self.options = worker_options(plan.main.loader)
        self.bad_rows = {n: BadRows(s.max_bad_samples) for n, s in plan.sources.items()}
        self.streams = {
            name: Stream(source)
            for name, source in plan.sources.items()
            if not isinstance(source, IndexedSource)
        }
        self.pool: RequestPool | None = None
        #: The iteration that has been begun, and is not committed yet.
        self.in_hand: Iteration | None = None
        #: Whether a checkpoint may come meanwhile, and need a stream's former state.
        self.may_save_in_hand: Callable[[], bool] = lambda: False
        self._device = device or plan.main.device
        self._ahead: Iterator[Iteration] | None = None
        self._answers: Iterator[tuple[list[object], list[Failure]]] = iter(())
        self._horizon = 0
        # Of the streams that the iteration in hand has read: the state that they had
        # before it, and the position that they have now.
        self._stream_states: dict[str, Any] = {}
        self._stream_positions: dict[str, Position] = {}

    @property
    def is_persistent(self) -> bool:
        return bool(self.options.get('persistent_workers'))

    def begin(self, horizon: int) -> Iterator[Step]:
        """The iteration's steps, if there is one. Reads ahead to ``horizon``."""
        if self._ahead is None or self.in_hand is not None or horizon != self._horizon:
            self._ahead = self._read_ahead(horizon)
        self.in_hand = next(self._ahead, None)
        return map(self._take, self.in_hand.steps if self.in_hand else ())

    def commit(self) -> set[str]:
        """Move the plan past the iteration in hand, and name its sources."""
        iteration, self.in_hand = self.in_hand, None
        if iteration is None:
            return set()
        self.plan.commit(iteration, self._stream_positions)
        self._stream_states, self._stream_positions = {}, {}
        return {draw.source for draws in iteration.steps for draw in draws}

    def stream_state(self, name: str) -> Any:
        """The state of a source's stream at the plan's cursor, if it has one."""
        if name in self._stream_states:
            return self._stream_states[name]
        return self.streams[name].state_dict() if name in self.streams else None

    def replan(self) -> None:
        """Throw away what was read ahead, from the next iteration on."""
        self._ahead = None

    def close_pool(self) -> None:
        """End the pool's workers. Streams keep theirs, and their place."""
        pool, self.pool, self._ahead, self._answers = self.pool, None, None, iter(())
        if pool is not None:
            pool.close()

    def close(self) -> None:
        """End every worker."""
        self.close_pool()
        for stream in self.streams.values():
            stream.close()

    def _read_ahead(self, horizon: int) -> Iterator[Iteration]:
        self.pool = self.pool or self._make_pool()
        self._horizon = horizon
        iterations, ahead = itertools.tee(self.plan.read(horizon))
        requests = (draws for iteration in ahead for draws in iteration.steps)
        self._answers = prefetch(self.pool.load(requests), self._device)
        return iterations

    def _make_pool(self) -> RequestPool:
        plan = self.plan
        pooled = [s for s in plan.sources.values() if isinstance(s, IndexedSource)]
        readers = {source.name: Reader(source) for source in pooled}
        init_fns = [(source.dataset, source.loader.worker_init_fn) for source in pooled]
        return RequestPool(
            Fetcher(readers, plan.combination.collates_together),
            WorkerSetup(plan.main.ranks, init_fns),
            plan.worker_seed,
            **(self.options if pooled else {}),
        )

    def _take(self, draws: Sequence[Draw]) -> Step:
        batches, failures = next(self._answers)
        for failure in failures:
            self.bad_rows[failure.source].report(failure)
        names = [draw.source for draw in draws]
        for number, name in enumerate(names):
            if name in self.streams:
                batches[number] = self._read_stream(name)
        rows = [draw.rows for draw in draws]
        if self.source_key is None:
            return Step(names, rows, batches)
        tags: Sequence[str | list[str]] = names
        if self.plan.combination.collates_together:
            tags = [[draw.source for draw in draws for _ in draw.rows or ()]]
        tagged = [tag_batch(b, self.source_key, tag) for b, tag in zip(batches, tags)]
        return Step(names, rows, tagged)

    def _read_stream(self, name: str) -> object:
        if self.may_save_in_hand():
            self._stream_states[name] = self.stream_state(name)
        position = self._stream_positions.get(name, self.plan.cursor.positions[name])
        seed = self.plan.sources[name].seed
        batch, self._stream_positions[name] = self.streams[name].read(position, seed)
        return batch
