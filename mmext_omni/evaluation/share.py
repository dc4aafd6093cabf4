"""This rank's share of an evaluation set, such that every sample counts once."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from mmengine.dist import all_gather_object, get_dist_info
from torch.utils.data import BatchSampler, IterableDataset

from ..compat.dataloader import stop_persistent_workers
from ..errors import ConfigError
from ..loading.loader import SeededDataLoader, is_indexed, is_presharded
from ..loading.order import row_sampler
from ..loading.prefetch import DevicePrefetcher
from ..loading.stream import length_of
from ..ranks import across_ranks


class Share:
    """The batches that this rank evaluates. Building one is a collective.

    Samplers pad, to make the ranks equally long. Where the loader's rows can be read,
    the padding is removed before anything is loaded, so no metric ever sees it. Any
    other loader is taken as it is.
    """

    def __init__(self, loader: Any, name: str) -> None:
        if length_of(loader) is None:
            raise ConfigError('its loader has no len(). Give one that has.')
        plain = loader.loader if isinstance(loader, DevicePrefetcher) else loader
        dataset, sampler = (
            getattr(loader, 'dataset', None),
            getattr(loader, 'sampler', None),
        )
        has_rows = length_of(dataset) is not None and not isinstance(
            dataset, IterableDataset
        )
        if is_indexed(plain):
            sampler = row_sampler(plain.batch_sampler)
        self._presharded = not has_rows or is_presharded(dataset, sampler)

        #: This rank's rows in the order of its batches, if they are known.
        self._rows: list[Any] | None = None
        self._batches = loader
        #: What ``Evaluator.evaluate`` is to cut the results to.
        self.size = sys.maxsize
        if is_indexed(plain):
            batches = _own_batches(plain, self._presharded)
            self._rows = [row for batch in batches for row in batch]
            self.size = across_ranks(len(self._rows), 'sum')
            device = getattr(loader, 'device', None)
            self._batches = SeededDataLoader.like(
                plain, batch_sampler=batches, seed=0, name=name, device=device
            )
        elif has_rows and not self._presharded:
            self.size = len(loader.dataset)
        if across_ranks(len(self), 'sum') == 0:
            raise ConfigError('it is empty. Check its paths and filters.')

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def close(self) -> None:
        """End any persistent workers."""
        stop_persistent_workers(self._batches)

    def label(self, results: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Pair this rank's results with keys that sort them into dataset order."""
        rank, world_size = get_dist_info()
        if self._rows is not None and len(results) != len(self._rows):
            raise ConfigError(
                f'the model gave {len(results)} results for {len(self._rows)} '
                'samples. Return one for each sample: a list, or tensors whose first '
                'dimension is the batch.'
            )
        places = itertools.count(rank, world_size) if self._rows is None else self._rows
        part = rank if self._presharded else 0
        return [((part, place), result) for place, result in zip(places, results)]


class _FixedBatches(list):
    # Every evaluation is the same pass, even under a random pipeline.
    epoch = 0


def _own_batches(loader: Any, presharded: bool) -> _FixedBatches:
    batch_sampler = loader.batch_sampler
    size = getattr(batch_sampler, 'batch_size', 1)
    if presharded:
        return _batched(range(len(loader.dataset)), size)
    if len(loader.dataset) == 0:
        return _FixedBatches()
    if (
        type(batch_sampler) is BatchSampler
    ):  # read from below it, since it may drop rows
        rows = [_plain(row) for row in _one_pass(batch_sampler.sampler)]
        return _batched(_own_rows(rows), size)
    batches = [[_plain(row) for row in batch] for batch in _one_pass(batch_sampler)]
    own = dict.fromkeys(_own_rows([row for batch in batches for row in batch]), True)
    kept = ([row for row in batch if own.pop(row, False)] for batch in batches)
    return _FixedBatches(filter(None, kept))


def _own_rows(rows: list[Any]) -> list[Any]:
    """Those of ``rows`` that no rank has at an earlier place."""
    rank, world_size = get_dist_info()
    parts = all_gather_object(rows)
    if all(part == rows for part in parts):  # a sampler that knows nothing of ranks
        return list(dict.fromkeys(rows))[rank::world_size]
    owners: dict[Any, int] = {}
    for place in range(max(map(len, parts))):
        for owner, part in enumerate(parts):
            if place < len(part):
                owners.setdefault(part[place], owner)
    return [row for row, owner in owners.items() if owner == rank]


def _one_pass(sampler: Any) -> Iterator[Any]:
    return itertools.islice(sampler, len(sampler))


def _plain(row: Any) -> Any:
    return row.item() if hasattr(row, 'item') else row


def _batched(rows: Sequence[Any], size: int) -> _FixedBatches:
    starts = range(0, len(rows), size)
    return _FixedBatches(list(rows[start : start + size]) for start in starts)
