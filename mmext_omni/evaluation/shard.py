"""Splits an evaluation set among the ranks, so that each row is scored once."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from mmengine.dist import all_gather_object, get_dist_info
from torch.utils.data import BatchSampler, IterableDataset

from ..compat.dataloader import copy_loader, stop_iterator
from ..distributed.collectives import across_ranks, failing_together
from ..loading.overlap import row_digests
from ..loading.passes import PassLoader, SharedPools
from ..loading.waits import watched
from ..sources.sizes import is_presharded, length_of
from ..sources.source import IndexedSource, IterableSource, Source
from ..utils.errors import ConfigError
from ..utils.seeding import preserve_generators, seed_host
from ..utils.settings import to_builtin

EMPTY = 'it is empty. Check its paths and filters.'


class EvalShard:
    """The batches that this rank evaluates. Building one is a collective.

    Samplers pad, to make the ranks equally long. Where the loader's rows can be read,
    the padding is removed before anything is loaded, so no metric ever sees it. Any
    other loader is taken as it is.

    Args:
        source: The set's samples.
        pools: The persistent workers that the set shares with other sets.
    """

    def __init__(self, source: Source, pools: SharedPools) -> None:
        dataset = source.dataset
        rows = None if isinstance(dataset, IterableDataset) else length_of(dataset)
        self._presharded = rows is None or is_presharded(source)
        #: This rank's rows in the order of its batches, if they are known.
        self._rows: list[Any] | None = None
        self._batches: list[list[Any]] | None = None
        #: The size to which ``Evaluator.evaluate`` cuts the results.
        self.size = sys.maxsize if self._presharded else rows
        if isinstance(source, IndexedSource):
            self._batches = batches = _batches_of_rank(source, self._presharded)
            self._rows = [row for batch in batches for row in batch]
            self.size = across_ranks(len(self._rows), 'sum')
            parts = copy_loader(source.loader, batch_sampler=batches)
            source = replace(source, loader=parts)
        self._source = source
        self._passes = PassLoader(pools)
        # An indexed set always reads pass 0, so a random pipeline gives equal samples.
        self._pass_indices = (
            itertools.count() if self._rows is None else itertools.repeat(0)
        )
        #: The batches of the last pass so far, and the most that a pass has had.
        self._count = self._longest = 0
        if (length := length_of(source.loader)) is None:
            check_stream(source)
        elif across_ranks(length, 'sum') == 0:
            raise ConfigError(EMPTY)
        elif isinstance(source, IterableSource):
            check_sized_stream(source)

    def __len__(self) -> int:
        """Return the number of batches, or an unsized stream's most so far."""
        return length_of(self._source.loader) or self._longest

    def __iter__(self) -> Iterator[object]:
        self._count = 0
        batches = self._passes.read(self._source, next(self._pass_indices))
        if self._rows is None:  # else the pool watches, and knows the rows
            batches = watched(batches, self._source.name)
        for batch in batches:
            self._count += 1
            self._longest = max(self._longest, self._count)
            yield batch

    def check_was_read(self) -> None:
        """Refuse to score a stream that gave nothing this time. A collective."""
        if self._rows is None and across_ranks(self._count, 'sum') == 0:
            raise ConfigError('it gave no batch. It must start again at each iter().')

    def describe(self, number: int) -> str:
        """Name batch ``number`` for a message, by its rows if they are known."""
        return f'rows {self._batches[number]}' if self._batches else f'batch {number}'

    def close(self) -> None:
        """End any persistent workers."""
        self._passes.close()

    def keyed(self, results: Sequence[object]) -> list[tuple[Any, object]]:
        """Pair this rank's results with keys that sort them into dataset order."""
        rank, world_size = get_dist_info()
        if self._rows is not None and len(results) != len(self._rows):
            raise ConfigError(
                f'the model gave {len(results)} results for {len(self._rows)} '
                'samples. Return one for each sample: a list, or tensors whose first '
                'dimension is the batch.'
            )
        positions = (
            itertools.count(rank, world_size) if self._rows is None else self._rows
        )
        part = rank if self._presharded else 0
        return [
            ((part, position), result) for position, result in zip(positions, results)
        ]


def _batches_of_rank(source: IndexedSource, presharded: bool) -> list[list[Any]]:
    sampler = source.batch_sampler
    num_rows = len(source.dataset)
    batch_size = source.batch_size or 1
    if presharded or not num_rows:
        return list(BatchSampler(range(num_rows), batch_size, drop_last=False))
    if type(sampler) is BatchSampler:  # read its sampler, since it may drop rows
        drawn = list(map(to_builtin, _one_pass(sampler.sampler, num_rows)))
        return list(
            BatchSampler(_rows_of_rank(drawn).values(), batch_size, drop_last=False)
        )
    batches = [list(map(to_builtin, batch)) for batch in _one_pass(sampler, num_rows)]
    unplaced = _rows_of_rank([row for batch in batches for row in batch])
    kept = (
        [unplaced.pop(_row_key(row)) for row in batch if _row_key(row) in unplaced]
        for batch in batches
    )
    return list(filter(None, kept))


def _rows_of_rank(rows: list[Any]) -> dict[Hashable, Any]:
    """Return the ``rows`` that this rank scores, by ``_row_key``. A collective.

    A row that several ranks have goes to the rank that has it at the earliest position.
    """
    rank, world_size = get_dist_info()
    parts = all_gather_object(rows)
    distinct = {_row_key(row): row for row in rows}
    if all(part == rows for part in parts):  # a sampler that knows nothing of ranks
        return dict(list(distinct.items())[rank::world_size])
    owners: dict[Hashable, int] = {}
    for position in range(max(map(len, parts))):
        for owner, part in enumerate(parts):
            if position < len(part):
                owners.setdefault(_row_key(part[position]), owner)
    return {key: distinct[key] for key, owner in owners.items() if owner == rank}


def _row_key(row: object) -> Hashable:
    return row if isinstance(row, Hashable) else repr(row)


def _one_pass(sampler: Any, rows: int) -> list[Any]:
    """Return one pass of ``sampler``, whose ``len`` may be too low.

    An endless sampler is cut at its ``len``.
    """
    length = len(sampler)
    most = max(length, rows)
    # Copied, since a batch sampler may fill one list again and again.
    drawn = list(map(copy.copy, itertools.islice(sampler, most + 1)))
    return drawn[:length] if len(drawn) > most else drawn


def check_stream(source: Source) -> None:
    """Refuse a stream without a length that is empty, or not sliced. A collective.

    A stream is sliced if each rank and worker reads a different part of it.
    """
    if isinstance(source.loader, Iterator):
        raise ConfigError(
            'it is an iterator, which can be read only once. Give an IterableDataset, '
            'or any object whose __iter__ starts again.'
        )
    starts = _start_digests(source)
    if not any(starts):
        raise ConfigError(EMPTY)
    _check_slices(starts)


def check_sized_stream(source: Source) -> None:
    """Refuse a stream with a length that is not sliced. A collective."""
    if source.loader.num_workers > 1 or source.ranks[1] > 1:
        _check_slices(_start_digests(source))


def _start_digests(source: Source) -> list[list[bytes]]:
    """Return, for each rank, a digest of each worker's first batch."""
    workers = getattr(source.loader, 'num_workers', 0)
    if isinstance(source, IterableSource):  # or shuffling would hide the same rows
        source = replace(source, shards_differ=False)
    digests = _first_batches(source, workers or 1)
    with failing_together():
        if not workers and digests != _first_batches(source, 1):
            _check_only_shuffles(source)
    return all_gather_object(digests)


def _check_only_shuffles(source: Source) -> None:
    """Refuse a stream that goes on where it was left. One that shuffles is fine."""
    first = len(_first_batches(source, None))
    second = len(_first_batches(source, None))
    if first != second or not first:
        raise ConfigError(
            'it goes on where it was left, and so would be scored on a part of its '
            'rows. It must start again at each iter().'
        )


def _check_slices(starts: list[list[bytes]]) -> None:
    if any(len(digests) > 1 and len(set(digests)) == 1 for digests in starts):
        readers = 'workers'
    elif len(starts) > 1 and all(digests == starts[0] for digests in starts):
        readers = 'ranks'
    else:
        return
    raise ConfigError(
        f'its {readers} all start with the same batch, so each row would count more '
        'than once. Give each its own slice, as mmext_omni.worker_shard() does.'
    )


def _first_batches(source: Source, count: int | None) -> list[bytes]:
    """Return a digest of each of the first ``count`` batches.

    A DataLoader's first batches come one from each worker.
    """
    passes = PassLoader()
    with preserve_generators():
        seed_host(0)
        batches = passes.read(source, 0)
        try:
            return [_digest(batch) for batch in itertools.islice(batches, count)]
        finally:
            if not getattr(source.loader, 'persistent_workers', False):
                stop_iterator(batches)
            passes.close()


def _digest(batch: object) -> bytes:
    return b''.join(itertools.chain(*row_digests(batch).values()))
