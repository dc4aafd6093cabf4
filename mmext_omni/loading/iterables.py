"""Loads an iterable dataset, seeded and with ``set_epoch`` in every worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..compat.dataloader import worker_options
from ..compat.webdataset import set_epoch_of_stages
from ..sources.source import IterableSource
from ..utils.errors import add_note
from ..utils.hashing import derive_key, hash_at
from ..utils.seeding import preserve_generators
from .augmenters import seeder_of
from .payload import BatchPayload, PackedBatch
from .pool import WorkerPool, WorkerSetup
from .shared_memory import explain_lack_of_room
from .worker_shard import using_ranks, worker_shard

_NEEDS_NO_COLLATING = (
    'With batch_size=None, collate_fn is given each item of the stream. If those are '
    'whole batches, set collate_fn=None.'
)


class IterableLoader:
    """Loads an ``IterableSource`` as a ready loader would. Each ``iter`` is a pass."""

    def __init__(self, source: IterableSource) -> None:
        self._source = source
        self._epoch = 0
        self._pool: WorkerPool | None = None
        #: Whether the dataset's own iterator has ended, in this process.
        self.has_run_out = False

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def restart_workers(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def __iter__(self) -> Iterator[object]:
        pool = self._pool or self._make_pool()
        parts = self._source.loader
        self._pool = pool if parts.persistent_workers else None
        try:
            yield from self._one_pass(pool)
        finally:
            if not parts.persistent_workers:
                pool.close()

    def _make_pool(self) -> WorkerPool:
        source, parts = self._source, self._source.loader
        return WorkerPool(
            _SeededStream(source),
            WorkerSetup(source.shards, [(source.dataset, parts.worker_init_fn)]),
            seed=0,  # the stream seeds each pass itself
            batch_size=parts.batch_size,
            drop_last=parts.drop_last,
            collate_fn=_Collate(parts),
            **worker_options(parts),
        )

    def _one_pass(self, pool: WorkerPool) -> Iterator[object]:
        seed = self._source.sample_seed
        in_workers = self._source.loader.num_workers > 0
        if seed is None and in_workers:
            seed = int(torch.randint(2**62, ()))
        pool.dataset.announce(self._epoch, seed)
        guard = nullcontext if seed is None or in_workers else preserve_generators
        batches = None
        while True:
            # Without workers, the dataset's code runs here, from the pool's start on.
            try:
                with using_ranks(self._source.shards), guard():
                    batches = pool.start() if batches is None else batches
                    payload = next(batches, None)
            except Exception as error:
                explain_lack_of_room(error)
                raise
            self.has_run_out = pool.dataset.has_run_out
            if payload is None:
                return
            yield payload.open()


class _Collate:
    """Calls the ``collate_fn`` of a loader, and wraps the batch in a payload."""

    def __init__(self, parts: DataLoader) -> None:
        self._collate_fn = parts.collate_fn
        self._wrap = PackedBatch if parts.num_workers else BatchPayload
        self._gets_batches = parts.batch_size is None

    def __call__(self, samples: Any) -> BatchPayload:
        try:
            batch = self._collate_fn(samples)
        except Exception as error:
            if self._gets_batches:
                add_note(error, _NEEDS_NO_COLLATING)
            raise
        return self._wrap(batch)


class _SeededStream(IterableDataset):
    """Seeds each sample of a stream by its pass, shard and number."""

    def __init__(self, source: IterableSource) -> None:
        self._dataset, self._shards_differ = source.dataset, source.shards_differ
        self.has_run_out = False
        self._pass = torch.zeros(3, dtype=torch.int64)
        if source.loader.num_workers:  # the only way to reach a running worker
            self._pass.share_memory_()

    def announce(self, epoch: int, seed: int | None) -> None:
        """Set the epoch and the seed of the next pass, for running workers too."""
        self._pass.copy_(torch.tensor([epoch, seed is not None, seed or 0]))

    def __iter__(self) -> Iterator[object]:
        epoch, is_seeded, seed = self._pass.tolist()
        self.has_run_out = False
        key = derive_key(seed, epoch, worker_shard()[0] if self._shards_differ else 0)
        seed_generators = seeder_of(self._dataset)
        if is_seeded:
            seed_generators(key)
        if hasattr(self._dataset, 'set_epoch'):
            self._dataset.set_epoch(epoch)
        set_epoch_of_stages(self._dataset, epoch)
        for number, sample in enumerate(self._dataset):
            yield sample
            if is_seeded:
                seed_generators(hash_at(key, number))
        self.has_run_out = True
