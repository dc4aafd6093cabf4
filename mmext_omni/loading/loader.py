"""DataLoaders that seed, and run their workers, as the train loops do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmengine.dist import get_dist_info
from torch.utils.data import DataLoader, IterableDataset

from ..compat.dataloader import RestartableDataLoader
from ..hashing import derive_key, hash_at
from ..ranks import across_ranks
from .bad_rows import BadRows
from .order import row_sampler, set_epoch
from .pool import RequestPool, WorkerPool, WorkerSetup, pool_options, usable_options
from .prefetch import prefetch
from .reader import Draw, Fetcher, Reader
from .seeding import preserve_generators, seed_host
from .workers import set_ranks, worker_shard

_END = object()


def is_indexed(loader: Any) -> bool:
    """Whether ``loader`` is no more than a dataset, a batch sampler and a collate."""
    return (
        type(loader) in (DataLoader, SeededDataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


def is_presharded(dataset: Any, sampler: Any) -> bool:
    """Whether each rank's ``dataset`` holds only its own part. A collective."""
    rows = len(dataset)
    uneven = across_ranks(rows, 'min') != across_ranks(rows, 'max')
    return uneven or bool(
        getattr(sampler, 'presharded', False)
        or getattr(dataset, 'split_huge_listfile_byrank', False)
    )


class PooledDataLoader(RestartableDataLoader):
    """Looks like any DataLoader, but loads through a pool of ours."""

    _pool: Any = None

    def __init__(
        self,
        dataset: Any,
        *,
        dist: bool = True,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, **usable_options(options))
        self.ranks = get_dist_info() if dist else (0, 1)
        self.device = device

    def restart_workers(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        pool = self._pool or self._make_pool()
        if self.persistent_workers:
            self._pool = pool
        try:
            yield from prefetch(self._one_pass(pool), self.device)
        finally:
            if pool is not self._pool and not self.persistent_workers:
                pool.close()

    def _setup(self) -> WorkerSetup:
        return WorkerSetup(self.ranks, [(self.dataset, self.worker_init_fn)])

    def _aside(self, batches: Iterator[Any], seeds: bool = True) -> Iterator[Any]:
        """Keep loading in this process from touching the caller's generators."""
        guard: Callable[[], AbstractContextManager[None]] = (
            preserve_generators if seeds and self.num_workers == 0 else nullcontext
        )
        while True:
            outer = set_ranks(self.ranks)
            try:
                with guard():
                    batch = next(batches, _END)
            finally:
                set_ranks(outer)
            if batch is _END:
                return
            yield batch

    def _make_pool(self) -> WorkerPool:
        raise NotImplementedError

    def _one_pass(self, pool: Any) -> Iterator[Any]:
        raise NotImplementedError


class SeededDataLoader(PooledDataLoader):
    """A map-style loader that seeds each sample by its pass and place.

    The pass is the sampler's ``epoch``. A finished pass moves it on by one, so that
    order and augmentation change even where nobody calls ``set_epoch``.
    """

    #: Builds this loader again for a run's seed, if the user gave it none.
    reseed: Callable[[int], SeededDataLoader] | None = None

    def __init__(
        self,
        dataset: Any,
        *,
        seed: int,
        name: str = 'main',
        max_bad_samples: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(dataset, **options)
        self.seed = seed
        self.name = name
        self.bad_rows = BadRows(max_bad_samples)
        self._passes = 0

    @classmethod
    def like(cls, loader: DataLoader, **changes: Any) -> SeededDataLoader:
        """A loader with the dataset, collation and workers of ``loader``."""
        options = dict(
            pool_options(loader),
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
        )
        return cls(loader.dataset, **{**options, **changes})

    def _make_pool(self) -> RequestPool:
        reader = Reader(
            self.name,
            self.dataset,
            self.collate_fn,
            self.seed,
            self.ranks,
            self.bad_rows.budget,
        )
        seed = derive_key(self.seed, self.ranks[0])
        return RequestPool(
            Fetcher({self.name: reader}), self._setup(), seed, **pool_options(self)
        )

    def _one_pass(self, pool: RequestPool) -> Iterator[Any]:
        sampler = row_sampler(self.batch_sampler)
        pass_index = self._pass_index(sampler)
        requests = _requests(self.name, self.batch_sampler or (), pass_index)
        for (batch,), failures in self._aside(pool.load(requests)):
            for failure in failures:
                self.bad_rows.report(failure)
            yield batch
        if self._pass_index(sampler) == pass_index:
            self._passes = pass_index + 1
            set_epoch(self._passes, sampler)

    def _pass_index(self, sampler: Any) -> int:
        return getattr(sampler, 'epoch', self._passes)


def _requests(
    name: str, batches: Iterable[Any], pass_index: int
) -> Iterator[tuple[Draw]]:
    # Not a method: its hold on the loader would keep a dropped one's workers alive.
    offset = 0
    for rows in batches:
        yield (Draw(name, pass_index, offset, rows),)
        offset += len(rows)


class StreamDataLoader(PooledDataLoader):
    """A loader of an iterable dataset, which gets ``set_epoch`` in every worker.

    With ``seed=None`` its randomness comes from the caller's global generators.
    """

    def __init__(
        self, dataset: Any, *, seed: int | None = None, **options: Any
    ) -> None:
        super().__init__(dataset, **options)
        self.seed = seed
        self.epoch = 0
        self._options = options

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. A finished pass moves it on by one."""
        self.epoch = epoch

    def twin(self) -> StreamDataLoader:
        """A loader of the same dataset, with workers of its own."""
        options = {**self._options, 'persistent_workers': False}
        return StreamDataLoader(self.dataset, seed=self.seed, **options)

    def _make_pool(self) -> WorkerPool:
        return WorkerPool(
            _SeededStream(self.dataset, shared=self.num_workers > 0),
            self._setup(),
            seed=0,  # the stream seeds each pass itself
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            collate_fn=self.collate_fn,
            **pool_options(self),
        )

    def _one_pass(self, pool: WorkerPool) -> Iterator[Any]:
        epoch = self.epoch
        seed = self.seed
        if seed is None and self.num_workers:
            seed = int(torch.randint(2**62, ()))
        pool.dataset.announce(epoch, seed)
        yield from self._aside(_start_lazily(pool), seeds=seed is not None)
        if self.epoch == epoch:
            self.epoch += 1


def _start_lazily(pool: WorkerPool) -> Iterator[Any]:
    # Without workers, starting runs the dataset's `__iter__`, which needs its ranks.
    yield from pool.start()


class _SeededStream(IterableDataset):
    """Seeds each sample of a stream by its pass, shard and number."""

    def __init__(self, dataset: Any, shared: bool) -> None:
        self._dataset = dataset
        self._pass = torch.zeros(3, dtype=torch.int64)
        if shared:  # the only way to reach a worker that is already running
            self._pass.share_memory_()

    def announce(self, epoch: int, seed: int | None) -> None:
        self._pass.copy_(torch.tensor([epoch, seed is not None, seed or 0]))

    def __iter__(self) -> Iterator[Any]:
        epoch, is_seeded, seed = self._pass.tolist()
        key = derive_key(seed, epoch, worker_shard()[0])
        if is_seeded:
            seed_host(key)
        set_epoch(epoch, self._dataset)
        for number, sample in enumerate(self._dataset):
            yield sample
            if is_seeded:
                seed_host(hash_at(key, number))
