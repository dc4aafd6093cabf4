"""The general sampler: shuffled, with replacement, or weighted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Sized

import numpy as np
from mmengine.registry import DATA_SAMPLERS

from ..utils.errors import ConfigError, check_choice
from ..utils.hashing import hashes_at, uniforms_at
from .base import SeekableSampler
from .permutation import permute
from .row_classes import find_classes

_BLOCK = 8192


@DATA_SAMPLERS.register_module()
class OmniSampler(SeekableSampler):
    """A distributed sampler that starts at once, whatever the dataset's size.

    Args:
        dataset: The dataset to sample.
        shuffle: Give each pass an order of its own.
        replace: Draw with replacement. By default only when there are ``weights``.
        round_up: Repeat a few rows to make all ranks equally long.
        weights: A number for each row, or ``'class_balanced'``.
        presharded: Each rank's dataset already holds only its own part. A pass is
            as long as the largest part; smaller ones repeat rows to match.
        seed: The same on every rank.
        dist: ``False`` ignores the process group.

    >>> list(OmniSampler(range(4), shuffle=False, seed=0).iter_from(1))
    [1, 2, 3]
    """

    def __init__(
        self,
        dataset: Sized,
        shuffle: bool = True,
        replace: bool | None = None,
        round_up: bool = True,
        weights: Sequence[float] | str | None = None,
        presharded: bool = False,
        seed: int | None = None,
        dist: bool = True,
    ) -> None:
        super().__init__(dataset, seed, presharded, dist)
        self.shuffle = shuffle
        self.replace = (weights is not None) if replace is None else replace
        self.round_up = round_up
        if weights is not None and not self.replace:
            raise ConfigError('weights draw with replacement. Remove replace=False.')
        if self.replace and not shuffle:
            raise ConfigError(
                'replace and weights draw at random. Remove them, or shuffle=False.'
            )
        self._edges = None if weights is None else self._read_weights(weights).cumsum()

    def __len__(self) -> int:
        rows = self._most_rows if self.round_up else self._rows - self._shard
        return max(math.ceil(rows / self._shards), 0)

    def _iterate(self, epoch: int, start: int) -> Iterator[int]:
        key, length = self._key(epoch), len(self)
        for first in range(start, length, _BLOCK):
            local = np.arange(first, min(first + _BLOCK, length))
            yield from self._rows_at(local * self._shards + self._shard, key).tolist()

    def _rows_at(self, places: np.ndarray, key: int) -> np.ndarray:
        if self._edges is not None:
            points = uniforms_at(key, places) * self._edges[-1]
            return self._edges.searchsorted(points, side='right')
        if self.replace:
            return hashes_at(key, places) % np.uint64(self._rows)
        places = places % self._rows
        return permute(places, self._rows, key) if self.shuffle else places

    def _read_weights(self, weights: Sequence[float] | str) -> np.ndarray:
        if isinstance(weights, str):
            check_choice('weights, as a word,', weights, ('class_balanced',))
            classes = find_classes(self.dataset)
            return 1 / np.bincount(classes)[classes]
        values = np.asarray(weights, dtype=np.float64)
        if values.shape != (self._rows,):
            raise ConfigError(
                f'weights has the shape {values.shape}. Give one number for each of '
                f"the dataset's {self._rows} rows."
            )
        bad = np.flatnonzero(~np.isfinite(values) | (values < 0))
        if len(bad):
            raise ConfigError(
                f'weights is {values[bad[0]]} at row {bad[0]}. Give finite numbers, '
                '0 or more.'
            )
        if not values.any():
            raise ConfigError('weights is 0 for every row. Raise at least one.')
        return values / values.max()
