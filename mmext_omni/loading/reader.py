"""Turns row numbers into batches. This is the code that runs in a worker."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmengine.dataset import default_collate, pseudo_collate
from torch.utils.data import Subset

from ..compat.dataloader import show_dataset_to_worker
from ..planning.order import Draw
from ..sources.source import IndexedSource
from ..utils.errors import SampleError, describe_error, log
from ..utils.hashing import derive_key, hash_at
from ..utils.seeding import seed_host
from ..utils.settings import to_builtin
from .augmenters import seeder_of

#: The draws that make one batch, each with the index of its source in the pool.
Request = Sequence[tuple[int, Draw]]
#: When so many rows fail one after another, it is not the rows that are at fault.
MOST_IN_A_ROW = 1000
_MOST_LISTED = 10
#: These draw no random number, and so need no seed.
_PLAIN_COLLATES = (default_collate, pseudo_collate, torch.utils.data.default_collate)


class Failure(NamedTuple):
    """A row that could not be loaded, and was swapped for another."""

    source: str
    row: object
    error: str


class Reader:
    """Loads a source's rows, each seeded by its place in the pass's global order."""

    def __init__(self, source: IndexedSource) -> None:
        # Not the source itself, whose sampler a spawned worker could not unpickle.
        self._name, self._ranks = source.name, source.ranks
        self.dataset = source.dataset
        self._collate_fn = source.loader.collate_fn
        self._budget = source.max_bad_samples
        self._labels = source.labels
        self._key = derive_key(source.seed, 'samples')
        function = getattr(self._collate_fn, 'func', self._collate_fn)
        self._collate_may_draw = function not in _PLAIN_COLLATES
        inner = source.dataset
        while isinstance(inner, Subset):  # its `__getitems__` is only a loop
            inner = inner.dataset
        self._reads_batches = bool(getattr(inner, '__getitems__', None))

    def read(self, draw: Draw, failures: list[Failure]) -> list[object]:
        """Load the samples of ``draw``, and add any swapped rows to ``failures``."""
        self._seed = seeder_of(self.dataset)  # anew, since a hook may switch pipelines
        if self._reads_batches:
            samples = self._read_at_once(draw, failures)
        else:
            _, samples = self._read_rows(draw, failures)
        try:
            return samples if self._labels is None else self._labels(samples)
        except Exception as error:
            raise self._error(f'labelling indices {draw.rows}', error) from error

    def _read_at_once(self, draw: Draw, failures: list[Failure]) -> list[object]:
        try:
            return self._read_batch(draw)
        except SampleError:
            known = len(failures)
            rows, _ = self._read_rows(draw, failures)
            if len(failures) == known:  # no row is to blame
                raise
        return self._read_batch(draw._replace(rows=rows))

    def collate(self, draw: Draw, samples: list[object]) -> object:
        """Collate ``samples``, seeded by the place of ``draw``."""
        if self._collate_may_draw:
            key, first = self._locate(draw)
            seed_host(hash_at(key, -1 - first))
        try:
            return self._collate_fn(samples)
        except Exception as error:
            raise self._error(f'collating indices {draw.rows}', error) from error

    def _locate(self, draw: Draw) -> tuple[int, int]:
        """Return the key of a draw's pass, and its first row's place in that pass."""
        rank, world_size = self._ranks
        return hash_at(self._key, draw.pass_index), draw.offset * world_size + rank

    def _read_batch(self, draw: Draw) -> list[object]:
        self._seed(hash_at(*self._locate(draw)))
        try:
            return self.dataset.__getitems__(draw.rows)
        except Exception as error:
            raise self._error(f'indices {draw.rows}', error) from error

    def _read_rows(
        self, draw: Draw, failures: list[Failure]
    ) -> tuple[list[object], list[object]]:
        """Return the rows, with others in place of any that fail, and their samples."""
        key, place = self._locate(draw)
        stride = self._ranks[1]
        rows, samples = list(draw.rows or ()), []
        for number, row in enumerate(rows):
            seed = hash_at(key, place + number * stride)
            self._seed(seed)
            try:
                samples.append(self._load(row))
            except Exception as error:
                rows[number], sample = self._swap(row, seed, error, failures)
                samples.append(sample)
        return rows, samples

    def _load(self, row: object) -> object:
        dataset = self.dataset
        return dataset.__getitems__([row]) if self._reads_batches else dataset[row]

    def _swap(
        self, row: object, seed: int, error: Exception, failures: list[Failure]
    ) -> tuple[object, object]:
        """Return a row that loads, and its sample, in place of one that has failed."""
        failed = [row]
        while len(failed) < min(self._budget + 1, len(self.dataset), MOST_IN_A_ROW):
            failures.append(Failure(self._name, row, describe_error(error)))
            while row in failed:
                seed = hash_at(seed, 1)
                row = seed % len(self.dataset)
            self._seed(seed)
            try:
                return row, self._load(row)
            except Exception as next_error:
                error = next_error
                failed.append(row)
        raise self._error(f'index {row}', error, failed) from error

    def _error(
        self, where: str, error: Exception, failed: Sequence[object] = ()
    ) -> SampleError:
        message = f'source {self._name!r}, {where}: {describe_error(error)}'
        if len(failed) >= MOST_IN_A_ROW:
            message += (
                f'\n{len(failed):,} rows failed one after another, which is the limit '
                'under any max_bad_samples. Check its paths and its pipeline.'
            )
        elif others := failed[:-1]:
            listed = f'{others[:_MOST_LISTED]}'
            if len(others) > _MOST_LISTED:
                listed += f' and {len(others) - _MOST_LISTED} more'
            message += (
                f'\nIt stood in for the failing indices {listed}, with '
                f'max_bad_samples={self._budget}.'
            )
        return SampleError(message)


class FetchResult(NamedTuple):
    """A batch, the rows that were swapped in it, and each source's time for it."""

    batch: object
    failures: list[Failure]
    seconds: list[tuple[str, float]]


class Fetcher:
    """A pool's dataset, which maps a ``Request`` to its ``FetchResult``."""

    def __init__(self, sources: Sequence[IndexedSource], in_workers: bool) -> None:
        self._readers = list(map(Reader, sources))
        self._in_workers = in_workers

    def __getitem__(self, request: Request) -> FetchResult:
        samples: list[object] = []
        failures: list[Failure] = []
        seconds = []
        began = time.perf_counter()
        for source_index, draw in request:
            reader = self._readers[source_index]
            if self._in_workers:
                show_dataset_to_worker(reader.dataset)
            read = reader.read(draw, failures)
            # A lone draw's samples stay in the container that `__getitems__` chose.
            samples = read if len(request) == 1 else [*samples, *read]
            now = time.perf_counter()
            seconds.append((draw.source, now - began))
            began = now
        source_index, draw = request[0]
        batch = self._readers[source_index].collate(draw, samples)
        collating = (time.perf_counter() - began) / len(request)
        seconds = [(name, reading + collating) for name, reading in seconds]
        return FetchResult(batch, failures, seconds)


class BadRows:
    """The distinct rows of one source that have failed on this rank."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.rows: set[object] = set()

    def report(self, failure: Failure) -> None:
        """Log a row's first failure, or raise if it is one too many."""
        source, row, error = failure
        row = to_builtin(row)
        if row in self.rows:
            return
        self.rows.add(row)
        message = f'source {source!r}, index {row}: {error}'
        if len(self.rows) > self.budget:
            raise SampleError(
                f'{message}\nThat makes {len(self.rows)} bad rows, and '
                f'max_bad_samples is {self.budget}. Mend the data, or raise it.'
            )
        count = f'{len(self.rows)} of at most {self.budget}'
        log(f'Swapped bad row {count}: {message}', logging.ERROR)  # from any rank
