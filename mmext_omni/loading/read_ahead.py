"""Decides which worker loads each batch, and how far ahead of training.

Each source goes round the workers by itself, so a slow one is spread over them all.
That never depends on timing, or a transform that caches would not repeat. Only how far
the plan is read does: further while the trainer waits and a worker has nothing to do.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

from ..planning.order import Draw
from .pool import FetchJob, RequestPool, describe_request
from .prefetch import Copy
from .reader import FetchResult, Request
from .waits import waiting_for

#: With several sources, up to this many times a stock loader's steps are read ahead.
_MAX_DEPTH_FACTOR = 8
#: A shorter silence is put down to results that are still in the pipe.
_SILENCE_SECONDS = 0.002


class ReadAhead:
    """Keeps a pool busy with the coming steps, and hands out their batches in order.

    Args:
        pool: The workers.
        source_indices: By name, the index in ``pool`` of each source that is not a
            stream.
        together: Whether a step's draws are collated as one batch.
        begin_copy: Copies the next step's batches to a device while this one trains.
    """

    def __init__(
        self,
        pool: RequestPool,
        source_indices: Mapping[str, int],
        together: bool,
        begin_copy: Callable[[object], Copy] | None,
    ) -> None:
        self.pool = pool
        self._source_indices = source_indices
        self._together = together
        self._begin_copy = begin_copy
        #: How many steps it reads ahead: at least, at present, and at most.
        self._min_reach = self._reach = max(pool.depth, self._begin_copy is not None)
        factor = _MAX_DEPTH_FACTOR if len(source_indices) > 1 else 1
        self._max_reach = pool.depth * factor
        # Each source starts at another worker, so the first batches are spread too.
        self._turns = {
            name: itertools.count(n) for n, name in enumerate(source_indices)
        }
        self._steps: Iterator[Sequence[Draw]] = iter(())
        self._planned: deque[list[FetchJob]] = deque()
        #: The jobs of the planned steps, and those kept from earlier plans, oldest
        #: first. Both are keyed by the ``id`` of the job's first draw.
        self._jobs: dict[int, FetchJob] = {}
        self._kept: dict[int, FetchJob] = {}
        self._copies: WeakKeyDictionary[FetchJob, Copy] = WeakKeyDictionary()

    def follow(self, steps: Iterator[Sequence[Draw]]) -> None:
        """Load ``steps``, in place of any earlier ones.

        A source's draws do not depend on the mix, so what was loaded for the earlier
        steps is kept for the source's next turn, as far as there is room.
        """
        self._steps = steps
        self._planned.clear()
        if not self._together:  # else its companions in the batch may have changed
            self._kept.update(reversed(self._jobs.items()))
        self._jobs.clear()

    def next_step(self) -> list[FetchResult]:
        """Return the next step's batches, except those of streams."""
        if not self._min_reach:  # no workers and no device, so nothing to do ahead
            return list(map(self._fetch_now, self._requests(next(self._steps))))
        while self._has_room(self._reach) and self._plan_step():
            pass
        self._forget_surplus()
        for job in self._planned[0]:
            self._wait_for(job)
        if self._begin_copy is not None and len(self._planned) > 1:
            for job in self._planned[1]:
                self._wait_for(job)
        return list(map(self._take, self._planned.popleft()))

    def _has_room(self, reach: int) -> bool:
        """Return whether to plan another step, beyond the one that is due."""
        if len(self._planned) <= self._min_reach:
            return True
        return len(self._planned) <= reach and self._shm_fraction(self._jobs) < 1

    def _shm_fraction(self, jobs: Mapping[int, FetchJob]) -> float:
        """Return the fraction of the spare shared memory that ``jobs`` will take."""
        shm_fractions = self.pool.shm_fractions
        unknown = 1 / (self._min_reach or 1)
        return sum(
            shm_fractions.get(job.source_index, unknown) for job in jobs.values()
        )

    def _forget_surplus(self) -> None:
        """Drop the oldest kept jobs while they are too many, or too large."""
        while (count := len(self._kept)) > self._min_reach and (
            count > self._max_reach or self._shm_fraction(self._jobs | self._kept) > 1
        ):
            del self._kept[next(iter(self._kept))]

    def _plan_step(self) -> bool:
        if (draws := next(self._steps, None)) is None:
            return False
        self._planned.append(list(map(self._job_for, self._requests(draws))))
        return True

    def _requests(self, draws: Sequence[Draw]) -> list[Request]:
        """Make a request for each batch of a step, except those of streams."""
        indices = self._source_indices
        pooled = [
            (indices[draw.source], draw) for draw in draws if draw.rows is not None
        ]
        return [pooled] if self._together else [[pair] for pair in pooled]

    def _fetch_now(self, request: Request) -> FetchResult:
        with waiting_for(partial(describe_request, request)):
            return self.pool.fetch(request)

    def _job_for(self, request: Request) -> FetchJob:
        _, first = request[0]
        if (job := self._kept.pop(id(first), None)) is None:
            job = self.pool.submit(request, next(self._turns[first.source]))
        self._jobs[id(first)] = job
        return job

    def _wait_for(self, job: FetchJob) -> None:
        if job.outcome is None:
            with waiting_for(partial(describe_request, job.request)):
                self._receive(job)
        begin_copy = None if job in self._copies else self._begin_copy
        if begin_copy is not None and isinstance(job.outcome, FetchResult):
            self._copies[job] = begin_copy(job.outcome.batch)

    def _receive(self, job: FetchJob) -> None:
        while job.outcome is None:
            could_help = self.pool.has_idle_worker and self._has_room(self._max_reach)
            if not self.pool.advance(job, _SILENCE_SECONDS if could_help else None):
                self._reach_further(job)

    def _reach_further(self, job: FetchJob) -> None:
        """Plan more steps, to give idle workers something to load."""
        while self.pool.has_idle_worker and self._has_room(self._max_reach):
            if not self._plan_step():  # the plan has ended, so there is only waiting
                self.pool.advance(job)
                return
            # With some slack, or the next uneven stretch would idle a worker again.
            needed = len(self._planned) - 1 + self.pool.size
            self._reach = max(self._reach, min(needed, self._max_reach))

    def _take(self, job: FetchJob) -> FetchResult:
        del self._jobs[id(job.request[0][1])]
        result = job.outcome
        copy = self._copies.pop(job, None)
        if not isinstance(result, FetchResult):
            raise cast(Exception, result)
        return result if copy is None else result._replace(batch=copy())
