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
from .read_ahead import ReadAhead
from .reader import BadRows
from .shared_memory import explain_lack_of_room
from .source_key import tag_batch
from .stream import Stream

_TIMED_BATCHES = 10
#: The place in a pool of each source that is not a stream.
SourceIndices = Mapping[str, int]


class PlanLoader:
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
        #: By source, the seconds that each of its last batches took to load.
        self.load_times = {
            name: deque[float](maxlen=_TIMED_BATCHES) for name in plan.sources
        }
        #: The pool that this feed has started, and must end.
        self.pool: RequestPool | None = None
        #: The iteration that has been begun, and is not committed yet.
        self.current_iteration: Iteration | None = None
        #: Whether a checkpoint may come meanwhile, and need a stream's former state.
        self.may_save_mid_iteration: Callable[[], bool] = lambda: False
        self._device = device or plan.main.device
        self._ahead: ReadAhead | None = None
        self._iterations: Iterator[Iteration] = iter(())
        #: Where those end; ``None`` if the plan must be read again.
        self._horizon: int | None = None
        # Of the streams that the iteration in hand has read: the state that they had
        # before it, and the position that they have now.
        self._stream_states: dict[str, Any] = {}
        self._stream_positions: dict[str, Position] = {}

    @property
    def is_persistent(self) -> bool:
        return bool(self.options.get('persistent_workers'))

    def load_through(
        self, pool: RequestPool, source_indices: SourceIndices
    ) -> ReadAhead:
        """Use ``pool``, in which the sources have these ``source_indices``."""
        if self._ahead is None or self._ahead.pool is not pool:
            together = self.plan.combination.collates_together
            self._ahead = ReadAhead(pool, source_indices, together, self._device)
            self.replan()
        return self._ahead

    def begin(self, horizon: int) -> Iterator[Step]:
        """The iteration's steps, if there is one. Reads ahead to ``horizon``."""
        ahead = self._ahead or self._start_pool()
        if self.current_iteration is not None or horizon != self._horizon:
            self._iterations, coming = itertools.tee(self.plan.read(horizon))
            ahead.follow(itertools.chain.from_iterable(map(_loads, coming)))
            self._horizon = horizon
        self.current_iteration = next(self._iterations, None)
        steps = self.current_iteration.steps if self.current_iteration else ()
        return (self._take(draws, ahead) for draws in steps)

    def extra_steps(self) -> Iterator[Step] | None:
        """Return the batches of ``Mix.extra_draws`` for the current iteration, if any."""
        iteration, ahead = self.current_iteration, self._ahead
        if iteration is None or ahead is None or not iteration.extra_draws:
            return None
        return (self._take([draw], ahead) for draw in iteration.extra_draws)

    def commit(self) -> set[str]:
        """Move the plan past the iteration in hand, and name its sources."""
        iteration, self.current_iteration = self.current_iteration, None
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
        """Read the plan again, from the next iteration on."""
        self._horizon = None

    def close_pool(self) -> None:
        """End the pool's workers. Streams keep theirs, and their place."""
        pool, self.pool, self._ahead, self._horizon = self.pool, None, None, None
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
        source_indices = {
            source.name: source_index for source_index, source in enumerate(pooled)
        }
        return self.load_through(self.pool, source_indices)

    def _take(self, draws: Sequence[Draw], ahead: ReadAhead) -> Step:
        batches = self._read_pool(ahead)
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

    def _read_pool(self, ahead: ReadAhead) -> list[object]:
        try:
            answers = ahead.next_step()
        except Exception as error:
            explain_lack_of_room(error)
            raise
        for answer in answers:
            for failure in answer.failures:
                self.bad_rows[failure.source].report(failure)
            for name, seconds in answer.seconds:
                self.load_times[name].append(seconds)
        return [answer.batch for answer in answers]

    def _read_stream(self, name: str) -> object:
        if name not in self._stream_states and self.may_save_mid_iteration():
            self._stream_states[name] = self.stream_state(name)
        position = self._stream_positions.get(name, self.plan.cursor.positions[name])
        seed, began = self.plan.sources[name].seed, time.perf_counter()
        batch, self._stream_positions[name] = self.streams[name].read(position, seed)
        self.load_times[name].append(time.perf_counter() - began)
        return batch


def _loads(iteration: Iteration) -> Sequence[Sequence[Draw]]:
    if not iteration.extra_draws:
        return iteration.steps
    return [*iteration.steps, *([draw] for draw in iteration.extra_draws)]
