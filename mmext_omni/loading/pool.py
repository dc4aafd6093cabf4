"""Pools of worker processes, with torch's DataLoader underneath."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.data import DataLoader

from ..compat.dataloader import (
    next_arrival,
    pins_memory,
    send_to_worker,
    show_dataset_to_worker,
    stop_iterator,
    usable_options,
)
from ..distributed.collectives import Ranks
from ..sources.source import IndexedSource
from ..utils.errors import add_note
from ..utils.settings import Settings
from .payload import BatchPayload, PackedBatch
from .reader import Fetcher, FetchResult, Request
from .worker_shard import set_ranks
from .workers import starting_workers, watch_parent


@dataclass
class WorkerSetup:
    """Prepares a worker, and runs each user's ``worker_init_fn`` on their dataset."""

    ranks: Ranks
    datasets: Sequence[tuple[object, Callable[[int], None] | None]]
    parent: int = 0

    def __call__(self, worker_id: int) -> None:
        watch_parent(self.parent)
        set_ranks(self.ranks)
        for dataset, init_fn in self.datasets:
            if init_fn is not None:
                show_dataset_to_worker(dataset)
                init_fn(worker_id)
        show_dataset_to_worker(self.datasets[0][0])


class WorkerPool:
    """Workers that live from the first ``start`` until ``close``.

    Args:
        dataset: What the workers read.
        setup: Runs once in each worker.
        seed: For the workers' base seeds, which torch would draw globally.
        options: Further DataLoader arguments.
    """

    def __init__(
        self, dataset: Any, setup: WorkerSetup, seed: int, **options: Any
    ) -> None:
        options['persistent_workers'] = True
        setup.parent = os.getpid()
        self.dataset = dataset
        self._loader = DataLoader(
            dataset,
            worker_init_fn=setup,
            generator=torch.Generator().manual_seed(seed),
            **usable_options(options),
        )
        self._iterator: Iterator[Any] | None = None

    def start(self) -> Iterator[Any]:
        """Begin a pass, and drop whatever was read ahead for the last one."""
        with starting_workers(self._loader.multiprocessing_context):
            self._iterator = iter(self._loader)
        return self._iterator

    def close(self) -> None:
        """End the workers. The pool cannot be used again."""
        iterator, self._iterator = self._iterator, None
        stop_iterator(iterator)


@dataclass(eq=False)
class FetchJob:
    """A request to a pool, and its outcome once that has arrived."""

    request: Request
    #: An error is kept until its batch is due, so that the steps before it train.
    outcome: FetchResult | Exception | None = None

    @property
    def source_index(self) -> int:
        return self.request[0][0]


def describe_request(request: Request) -> str:
    """Name the sources and rows of a request, for a message."""
    return ' and '.join(f'source {d.source!r}, indices {d.rows}' for _, d in request)


class RequestPool(WorkerPool):
    """Workers that load rows of ``sources``. The caller picks each request's worker.

    Args:
        sources: The sources to load. A request names each by its index in this list.
        ranks: What ``worker_shard`` tells in the workers.
        seed: For the workers' base seeds.
        options: The DataLoader arguments that set up workers.
    """

    def __init__(
        self,
        sources: Sequence[IndexedSource],
        ranks: Ranks,
        seed: int,
        options: Settings,
    ) -> None:
        self.size: int = options.get('num_workers', 0)
        #: How many batches a stock loader would read ahead.
        self.depth = 0
        if self.size:
            self.depth = self.size * (options['prefetch_factor'] or 2)
        #: By source index, the greatest ``BatchPayload.shm_fraction`` so far.
        self.shm_fractions: dict[int, float] = {}
        self._fetcher = Fetcher(sources, in_workers=self.size > 0)
        datasets = [
            (source.dataset, source.loader.worker_init_fn) for source in sources
        ]
        super().__init__(
            self._fetcher,
            WorkerSetup(ranks, datasets),
            seed,
            sampler=(),
            batch_size=None,
            collate_fn=PackedBatch,
            **options,
        )
        self._request_ids = itertools.count()
        # Weak, so that the result of a job that nobody wants any more is dropped.
        self._jobs: WeakValueDictionary[int, FetchJob] = WeakValueDictionary()
        self._backlogs = [0] * self.size
        self._pins = pins_memory(self.start())

    @property
    def has_idle_worker(self) -> bool:
        """Whether some worker has finished all the requests that it was sent."""
        return 0 in self._backlogs

    def submit(self, request: Request, turn: int) -> FetchJob:
        """Send ``request`` to the worker whose ``turn`` it is, if there are any."""
        job = FetchJob(request)
        if self.size:
            worker = turn % self.size
            request_id = next(self._request_ids) * self.size + worker
            self._jobs[request_id] = job
            self._backlogs[worker] += 1
            send_to_worker(self._iterator, worker, request_id, request)
        return job

    def fetch(self, request: Request) -> FetchResult:
        """Load ``request`` in this process, as a pool without workers does."""
        result = self._fetcher[request]
        return BatchPayload(result).pin_memory().open() if self._pins else result

    def advance(self, job: FetchJob, patience: float | None = None) -> bool:
        """Receive one result, which may belong to another job than ``job``.

        Returns ``False`` if none has come within ``patience`` seconds.
        """
        if not self.size:
            job.outcome = self.fetch(job.request)
            return True
        try:
            arrival = next_arrival(self._iterator, patience)
        except RuntimeError as error:  # a timeout, or a worker's death
            add_note(
                error, f'This happened in waiting for {describe_request(job.request)}.'
            )
            raise
        if arrival is None:
            return False
        request_id, outcome = arrival
        self._backlogs[request_id % self.size] -= 1
        if (finished := self._jobs.pop(request_id, None)) is None:
            return True
        if isinstance(outcome, BatchPayload):
            source_index = finished.source_index
            self.shm_fractions[source_index] = max(
                self.shm_fractions.get(source_index, 0), outcome.shm_fraction
            )
            outcome = outcome.open()
        finished.outcome = outcome
        return True
