"""Notices ranks or workers that all read the same rows of a stream."""

from __future__ import annotations

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass

import numpy as np
import torch
from mmengine.dist import all_gather_object
from mmengine.structures import BaseDataElement
from torch import Tensor
from torch.utils.data import IterableDataset

from ..sources.source import Source
from ..utils.errors import ConfigError, log

#: How many batches of each reader are compared.
_BATCHES = 4
#: A digest of each row of each field, by the field's dotted path.
Batch = dict[str, tuple[bytes, ...]]


class OverlapCheck:
    """Compares the first batches that are trained on, so it takes no row away.

    Each reader augments in its own way, so one field is enough: an id, a path or a
    label that changes from row to row, and is the same for all readers.
    """

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._only_warns = False
        is_iterable = isinstance(source.dataset, IterableDataset)
        self._workers = getattr(source.loader, 'num_workers', 0) if is_iterable else 0
        owners = source.dataset, source.loader
        is_split = any(getattr(owner, 'presharded', False) for owner in owners)
        self._has_ranks = source.ranks[1] > 1
        self._batches_to_compare = 0
        if not is_split and (self._has_ranks or self._workers > 1):
            self._batches_to_compare = _BATCHES * max(self._workers, 1)
        self._batches: list[Batch] = []

    @property
    def is_done(self) -> bool:
        """Whether nothing is left to compare."""
        return not self._batches_to_compare

    def resume(self, is_done: bool | None) -> None:
        """Restore ``is_done`` from a checkpoint. Version 0.2 stored none.

        A run of 0.2 was not refused when it began, so its restart only warns.
        """
        self._only_warns = is_done is None
        if is_done:
            self._batches_to_compare = 0

    def record(self, batch: object) -> None:
        """Record a batch, and compare the readers once there are enough batches.

        Every rank must call this at the same steps: the comparison is a collective.
        """
        if not self._batches_to_compare:
            return
        self._batches.append({})
        with suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            self._batches[-1] = row_digests(batch)  # a batch may hold anything
        if len(self._batches) == self._batches_to_compare:
            batches, self._batches = self._batches, []
            self._batches_to_compare = 0
            self._compare(batches)

    def _compare(self, batches: list[Batch]) -> None:
        # A DataLoader takes a batch from each of its workers in turn.
        by_worker = [batches[n :: self._workers] for n in range(self._workers)]
        finding = batches[:_BATCHES], _common_field(by_worker)
        findings = all_gather_object(finding) if self._has_ranks else [finding]
        by_rank, worker_fields = zip(*findings)
        if (field := _common_field(by_rank)) is not None:
            self._report('ranks', field)
        elif None not in worker_fields:
            self._report('workers', worker_fields[0])

    def _report(self, readers: str, field: str) -> None:
        message = (
            f'all {readers} read the same rows of source {self._name!r}: their first '
            f'{_BATCHES} batches have the same {field or "values"}. Give each its own '
            'slice, with mmext_omni.worker_shard(), or with split_dataset_by_node in '
            'datasets, or nodesplitter in WebDataset. If each has its own already, '
            'give the dataset the attribute presharded = True.'
        )
        if not self._only_warns:
            raise ConfigError(message)
        log(f'It seems that {message}')


def _common_field(readers: Sequence[Sequence[Batch]]) -> str | None:
    """Name a field that tells rows apart, and is the same for all ``readers``."""
    if len(readers) < 2:
        return None
    for field in readers[0][0]:
        first, *others = (
            [batch.get(field, ()) for batch in reader] for reader in readers
        )
        rows = [row for batch in first for row in batch]
        # Labels that come sorted are the same for readers that take turns.
        changes = sum(a != b for a, b in zip(rows, rows[1:]))
        is_telling = len(set(first)) > 2 and 2 * changes >= len(rows)
        if is_telling and all(other == first for other in others):
            return field
    return None


def row_digests(batch: object) -> dict[str, tuple[bytes, ...]]:
    """Return a digest of each row of each field, by the field's dotted path."""
    digests = defaultdict[str, list[bytes]](list)
    for path, value in _leaf_bytes(batch, ()):
        digests['.'.join(path)].append(hashlib.blake2b(value, digest_size=8).digest())
    return {path: tuple(rows) for path, rows in digests.items()}


def _leaf_bytes(
    data: object, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], bytes]]:
    if isinstance(data, BaseDataElement):
        data = dict(sorted(data.all_items()))
    if is_dataclass(data):
        data = {field.name: getattr(data, field.name) for field in fields(data)}
    if isinstance(data, Tensor):
        dense = torch.atleast_2d(data.detach().to_dense().cpu().unsqueeze(-1))
        data = (
            dense.flatten().clone().view(torch.uint8).numpy().reshape(len(dense), -1)
            if dense.numel()
            else b''
        )
    if isinstance(data, Mapping):
        for key, item in data.items():
            yield from _leaf_bytes(item, (*path, str(key)))
    elif isinstance(data, (list, tuple)):
        # A list of one kind is the samples. Any other, and a tuple, is their fields.
        holds_samples = isinstance(data, list) and len(set(map(_kind, data))) == 1
        for number, item in enumerate(data):
            yield from _leaf_bytes(
                item, path if holds_samples else (*path, str(number))
            )
    elif isinstance(data, np.ndarray) and not data.dtype.hasobject:
        yield from ((path, row.tobytes()) for row in np.atleast_1d(data))
    else:
        yield path, pickle.dumps(data)


def _kind(item: object) -> object:
    return (item.dtype, item.ndim) if isinstance(item, Tensor) else type(item)
