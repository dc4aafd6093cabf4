"""Turns a plan's iterations into batches, through one pool of workers."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..compat.dataloader import worker_options
from ..mixing.combine import Step
from ..planning.cursor import Position
from ..planning.order import Draw
from ..planning.plan import Iteration, Plan
from ..sources.source import IndexedSource
from .pool import RequestPool
from .prefetch import copier_to
from .read_ahead import ReadAhead
from .reader import BadRows
from .shared_memory import explain_lack_of_room
from .source_key import tag_batch
from .stream import Stream

_TIMED_BATCHES = 10
#: By name, the index in a pool of each source that is not a stream.
SourceIndices = Mapping[str, int]


class PlanLoader:
    """Supplies the steps of the iteration at the plan's cursor.

    Args:
        plan: What to load.
        source_key: Where to write the source's name in a batch, if anywhere.
        device: Where to prefetch the large tensors of batches to. Without it, all go
            to main's device, if it has one.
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
        #: By source, the seconds that each of its last batches took to load.
        self.load_times = {
            name: deque[float](maxlen=_TIMED_BATCHES) for name in plan.sources
        }
        #: The pool that this loader has started, and must close.
        self.pool: RequestPool | None = None
        #: The iteration that has been begun, and is not committed yet.
        self.current_iteration: Iteration | None = None
        #: Tells whether a checkpoint may be saved during an iteration, and so need the
        #: state that a stream had before it.
        self.may_save_mid_iteration: Callable[[], bool] = lambda: False
        self._begin_copy = copier_to(
            device or plan.main.device, only_large=bool(device)
        )
        self._read_ahead: ReadAhead | None = None
        self._iterations: Iterator[Iteration] = iter(())
        #: The iteration at which ``_iterations`` ends; ``None`` if the plan must be
        #: read again.
        self._horizon: int | None = None
        # For each stream that the current iteration has read: its state before the
        # iteration, and its position now.
        self._stream_states: dict[str, Any] = {}
        self._stream_positions: dict[str, Position] = {}

    @property
    def is_persistent(self) -> bool:
        return bool(self.options.get('persistent_workers'))

    def load_through(
        self, pool: RequestPool, source_indices: SourceIndices
    ) -> ReadAhead:
        """Use ``pool``, in which the sources have these ``source_indices``."""
        if self._read_ahead is None or self._read_ahead.pool is not pool:
            together = self.plan.combination.collates_together
            self._read_ahead = ReadAhead(
                pool, source_indices, together, self._begin_copy
            )
            self.replan()
        return self._read_ahead

    def begin(self, horizon: int) -> Iterator[Step]:
        """Begin the next iteration, and return its steps; none if the plan has ended.

        Batches are loaded ahead as far as iteration ``horizon``.
        """
        read_ahead = self._read_ahead or self._start_pool()
        if self.current_iteration is not None or horizon != self._horizon:
            self._iterations, coming = itertools.tee(self.plan.read(horizon))
            to_load = itertools.chain.from_iterable(map(_draws_to_load, coming))
            read_ahead.follow(to_load)
            self._horizon = horizon
        self.current_iteration = next(self._iterations, None)
        steps = self.current_iteration.steps if self.current_iteration else ()
        return (self._load_step(draws, read_ahead) for draws in steps)

    def extra_steps(self) -> Iterator[Step] | None:
        """Return the current iteration's ``Mix.extra_draws`` as steps, if any."""
        iteration, read_ahead = self.current_iteration, self._read_ahead
        if iteration is None or read_ahead is None or not iteration.extra_draws:
            return None
        return (self._load_step([draw], read_ahead) for draw in iteration.extra_draws)

    def commit(self) -> set[str]:
        """Move the plan past the current iteration, and return its sources' names."""
        iteration, self.current_iteration = self.current_iteration, None
        if iteration is None:
            return set()
        self.plan.commit(iteration, self._stream_positions)
        self._stream_states, self._stream_positions = {}, {}
        return {draw.source for draws in iteration.steps for draw in draws}

    def stream_state(self, name: str) -> Any:
        """Return the state of a source's stream at the plan's cursor, if it has one."""
        if name in self._stream_states:
            return self._stream_states[name]
        return self.streams[name].state_dict() if name in self.streams else None

    def replan(self) -> None:
        """Read the plan again, from the next iteration on."""
        self._horizon = None

    def close_pool(self) -> None:
        """End the pool's workers. Streams keep their workers and their positions."""
        pool = self.pool
        self.pool = self._read_ahead = self._horizon = None
        if pool is not None:
            pool.close()

    def close(self) -> None:
        """End every worker."""
        self.close_pool()
        for stream in self.streams.values():
            stream.close()

    def _start_pool(self) -> ReadAhead:
        plan = self.plan
        pooled = [s for s in plan.sources.values() if isinstance(s, IndexedSource)]
        options = self.options if pooled else {}
        self.pool = RequestPool(pooled, plan.main.ranks, plan.worker_seed, options)
        source_indices = {source.name: index for index, source in enumerate(pooled)}
        return self.load_through(self.pool, source_indices)

    def _load_step(self, draws: Sequence[Draw], read_ahead: ReadAhead) -> Step:
        batches = self._read_pool(read_ahead)
        names = [draw.source for draw in draws]
        if self.streams:
            for number, name in enumerate(names):
                if name in self.streams:
                    batches.insert(number, self._read_stream(name))
        rows = [draw.rows for draw in draws]
        if self.source_key is None:
            return Step(names, rows, batches)
        tags: Sequence[str | list[str]] = names
        if self.plan.combination.collates_together:
            tags = [[draw.source for draw in draws for _ in draw.rows or ()]]
        tagged = [tag_batch(b, self.source_key, tag) for b, tag in zip(batches, tags)]
        return Step(names, rows, tagged)

    def _read_pool(self, read_ahead: ReadAhead) -> list[object]:
        try:
            results = read_ahead.next_step()
        except Exception as error:
            explain_lack_of_room(error)
            raise
        for result in results:
            for failure in result.failures:
                self.bad_rows[failure.source].report(failure)
            for name, seconds in result.seconds:
                self.load_times[name].append(seconds)
        return [result.batch for result in results]

    def _read_stream(self, name: str) -> object:
        if name not in self._stream_states and self.may_save_mid_iteration():
            self._stream_states[name] = self.stream_state(name)
        position = self._stream_positions.get(name, self.plan.cursor.positions[name])
        seed = self.plan.sources[name].seed
        began = time.perf_counter()
        batch, self._stream_positions[name] = self.streams[name].read(position, seed)
        self.load_times[name].append(time.perf_counter() - began)
        return batch


def _draws_to_load(iteration: Iteration) -> Sequence[Sequence[Draw]]:
    """Return the draws of an iteration's steps, and then each extra draw alone."""
    if not iteration.extra_draws:
        return iteration.steps
    return [*iteration.steps, *([draw] for draw in iteration.extra_draws)]
