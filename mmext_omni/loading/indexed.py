"""A map-style dataset as a source: planned by index, and loaded by the pool."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from mmengine.logging import print_log
from torch.utils.data import DataLoader

from ..errors import ConfigError
from ..ranks import across_ranks
from ..samplers import MPerClassSampler
from .loader import SeededDataLoader, is_presharded
from .order import BatchOrder, copy_sampler, is_endless, row_sampler, set_epoch
from .reader import Draw, Reader
from .source import Source


def check_not_empty(dataset: Any) -> None:
    """Refuse, on every rank, a dataset that is empty on any."""
    if across_ranks(len(dataset), 'min') == 0:
        where = ' on some rank' if across_ranks(len(dataset), 'max') else ''
        raise ConfigError(f'its dataset is empty{where}. Check its paths and filters.')


class IndexedSource(Source):
    """A source whose every batch can be named by a position.

    Args:
        name: The source's name.
        is_main: Whether it samples with the run's own seed.
        make_loader: Builds, for a seed, a DataLoader to take the parts from.
        run_seed: The run's seed so far. A resume may bring another.
        max_bad_samples: How many distinct rows may fail.
    """

    pass_length: int

    def __init__(
        self,
        name: str,
        is_main: bool,
        make_loader: Callable[[int], DataLoader],
        run_seed: int,
        max_bad_samples: int = 0,
    ) -> None:
        super().__init__(name, is_main, max_bad_samples)
        self._make_loader = make_loader
        self._build(self.seed_for(run_seed))

    def _build(self, seed: int) -> None:
        self.seed = seed
        self._used = False
        self.loader = self._make_loader(seed)
        batch_sampler = self.loader.batch_sampler
        sampler = row_sampler(batch_sampler)
        self.batch_size = getattr(batch_sampler, 'batch_size', None)
        self._local_rows = len(self.dataset)
        check_not_empty(self.dataset)
        presharded = is_presharded(self.dataset, sampler)
        rows = across_ranks(self._local_rows, 'sum') if presharded else self._local_rows
        self.rows = rows
        self._check_sampler(sampler, presharded)

        self._endless = is_endless(batch_sampler, self.dataset)
        if self._endless and self.global_batch:
            length = math.ceil(rows / self.global_batch)
        else:
            length = len(batch_sampler)
        if across_ranks(length, 'min') == 0:
            raise ConfigError(
                f'its {rows} rows fill no batch of {self.batch_size} on each of '
                f'{self.ranks[1]} rank(s). Lower batch_size, or set drop_last=False.'
            )
        self.pass_length = across_ranks(length, 'max')

    def _check_sampler(self, sampler: Any, presharded: bool) -> None:
        splits = getattr(sampler, 'world_size', getattr(sampler, 'num_replicas', 1)) > 1
        if presharded and splits and not getattr(sampler, 'presharded', False):
            raise ConfigError(
                f'each rank holds its own part, which {type(sampler).__name__} would '
                "split again. Use sampler=dict(type='OmniSampler', presharded=True)."
            )
        if not isinstance(sampler, MPerClassSampler):
            return
        if sampler.batch_size not in (None, self.batch_size):
            raise ConfigError(
                f'its batch_size is {self.batch_size}, but that of its '
                f'MPerClassSampler is {sampler.batch_size}. Make them equal.'
            )

    def start(self, run_seed: int) -> None:
        seed = self.seed_for(run_seed)
        if seed != self.seed or self._used:
            self._build(seed)
        self._seek()

    def _seek(self) -> None:
        self._used = True
        if self.position.batches >= self.pass_length:
            self.position.begin_new_pass()
        order = BatchOrder(
            self.name,
            self.loader.batch_sampler,
            self.pass_length,
            self._endless,
            self.seed,
        )
        self._draws = order.draws(self.position.passes, self.position.batches)
        # Kept until consumed, so that planning again needs no replay of the sampler.
        self._ahead: deque[Draw] = deque()
        self._consumed = 0

    def reader(self) -> Reader:
        """The part of this source that a worker needs."""
        return Reader(
            self.name,
            self.dataset,
            self.loader.collate_fn,
            self.seed,
            self.ranks,
            self.bad_rows.budget,
        )

    def upcoming(self) -> Iterator[Draw]:
        for number in itertools.count(self._consumed):
            if number - self._consumed == len(self._ahead):
                self._ahead.append(next(self._draws))
            yield self._ahead[number - self._consumed]

    def consume(self, batch: Any) -> Any:
        draw = self._ahead.popleft()
        self._consumed += 1
        self.position.samples += len(draw.rows or ()) * self.ranks[1]
        self.position.batches += 1
        if self.position.batches == self.pass_length:
            self.position.begin_new_pass()
        return batch

    def side_batches(self) -> Iterator[Any]:
        fresh = self._make_loader(self.seed).batch_sampler
        if fresh is self.loader.batch_sampler:
            fresh = copy_sampler(fresh, self.dataset)
        set_epoch(self.position.passes, fresh, row_sampler(fresh))
        loader = SeededDataLoader.like(
            self.loader,
            batch_sampler=fresh,
            seed=self.seed,
            name=self.name,
            max_bad_samples=self.bad_rows.budget,
            persistent_workers=False,
        )
        return iter(loader)

    def restart(self) -> None:
        if len(self.dataset) != self._local_rows:
            print_log(
                f'Source {self.name!r} went from {self._local_rows} to '
                f'{len(self.dataset)} rows, and starts a new pass.',
                logger='current',
            )
            self._build(self.seed)
            self.position.begin_new_pass()
            self._seek()

    def close(self) -> None:
        """It has no workers of its own."""
