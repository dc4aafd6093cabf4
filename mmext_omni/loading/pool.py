"""One set of worker processes, with torch's DataLoader underneath."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..compat.dataloader import show_dataset_to_worker, stop_iterator, usable_options
from ..ranks import Ranks
from .workers import set_ranks, starting_workers, watch_parent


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
    """Workers that start on first use, and live until ``close``.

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


class RequestPool(WorkerPool):
    """A pool that answers requests, in order, with ``fetcher[request]``."""

    def __init__(
        self, fetcher: object, setup: WorkerSetup, seed: int, **options: Any
    ) -> None:
        self._requests = _Requests()
        super().__init__(
            fetcher,
            setup,
            seed,
            sampler=self._requests,
            batch_size=None,
            collate_fn=_unchanged,
            **options,
        )

    def load(self, requests: Iterable[Any]) -> Iterator[Any]:
        """Answer ``requests``, in place of any earlier ones."""
        self._requests.pending = iter(requests)
        if self._loader.num_workers == 0 and not self._loader.pin_memory:
            return map(self.dataset.__getitem__, self._requests.pending)
        return self.start()


class _Requests:
    pending: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.pending


def _unchanged(answer: object) -> object:
    return answer
