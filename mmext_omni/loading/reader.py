"""Turns row numbers into batches. This is the code that runs in a worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import Subset

from ..errors import SampleError, describe
from ..hashing import derive_key, hash_at
from .seeding import seed_host


class Draw(NamedTuple):
    """One batch of a source, before anything is loaded."""

    source: str
    pass_index: int = 0
    #: How many rows this rank has drawn earlier in the pass.
    offset: int = 0
    #: ``None`` for a stream, which picks its own.
    rows: Sequence[Any] | None = None


class Failure(NamedTuple):
    """A row that could not be loaded, and was swapped for another."""

    source: str
    row: Any
    error: str


@dataclass
class Reader:
    """Loads a source's rows, each seeded by its place in the pass's global order."""

    name: str
    dataset: Any
    collate_fn: Callable[[list[Any]], Any]
    seed: int
    ranks: tuple[int, int]
    max_bad_samples: int = 0

    def __post_init__(self) -> None:
        self._key = derive_key(self.seed, 'samples')
        inner = self.dataset
        while isinstance(inner, Subset):  # its `__getitems__` is only a loop
            inner = inner.dataset
        self._reads_batches = bool(getattr(inner, '__getitems__', None))

    def read(self, draw: Draw, failures: list[Failure]) -> list[Any]:
        """The samples of ``draw``. Rows that were swapped are added to ``failures``."""
        rows = draw.rows or ()
        key, first = self._locate(draw)
        if self._reads_batches:
            seed_host(hash_at(key, first))
            try:
                return self.dataset.__getitems__(rows)
            except Exception as error:
                if not hasattr(self.dataset, '__getitem__'):
                    raise self._error(f'indices {rows}', error) from error
                # Otherwise find the culprit, row by row.
        stride = self.ranks[1]
        return [
            self._read_row(row, hash_at(key, first + number * stride), failures)
            for number, row in enumerate(rows)
        ]

    def collate(self, draw: Draw, samples: list[Any]) -> Any:
        """Collate ``samples``, seeded by the place of ``draw``."""
        key, first = self._locate(draw)
        seed_host(hash_at(key, -1 - first))
        try:
            return self.collate_fn(samples)
        except Exception as error:
            raise self._error(f'collating indices {draw.rows}', error) from error

    def _locate(self, draw: Draw) -> tuple[int, int]:
        rank, world_size = self.ranks
        return hash_at(self._key, draw.pass_index), draw.offset * world_size + rank

    def _read_row(self, row: Any, bits: int, failures: list[Failure]) -> Any:
        failed: list[Any] = []
        while True:
            seed_host(bits)
            try:
                return self.dataset[row]
            except Exception as error:
                failed.append(row)
                if len(failed) > self.max_bad_samples or len(failed) >= len(
                    self.dataset
                ):
                    raise self._error(f'index {row}', error, failed) from error
                failures.append(Failure(self.name, row, describe(error)))
            while row in failed:
                bits = hash_at(bits, 1)
                row = bits % len(self.dataset)

    def _error(
        self, where: str, error: Exception, failed: Sequence[Any] = ()
    ) -> SampleError:
        message = f'source {self.name!r}, {where}: {describe(error)}'
        if len(failed) > 1:
            message += (
                f'\nIt stood in for the failing indices {failed[:-1]}, with '
                f'max_bad_samples={self.max_bad_samples}.'
            )
        return SampleError(message)


@dataclass
class Fetcher:
    """The pool's dataset: its index is a step's draws, and its item their batches."""

    readers: Mapping[str, Reader]
    concat: bool = False

    def __getitem__(self, draws: Sequence[Draw]) -> tuple[list[Any], list[Failure]]:
        failures: list[Failure] = []
        if self.concat:
            samples = [
                sample
                for draw in draws
                for sample in self.readers[draw.source].read(draw, failures)
            ]
            return [self.readers[draws[0].source].collate(draws[0], samples)], failures
        return [self._batch(draw, failures) for draw in draws], failures

    def _batch(self, draw: Draw, failures: list[Failure]) -> Any:
        if draw.rows is None:
            return None
        reader = self.readers[draw.source]
        return reader.collate(draw, reader.read(draw, failures))
