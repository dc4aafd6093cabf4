"""A sampler of a few rows from each of several classes, for metric learning."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
from mmengine.registry import DATA_SAMPLERS

from ..utils.errors import ConfigError, check_count
from .base import SeekableSampler
from .permutation import shuffled
from .row_classes import find_classes


@DATA_SAMPLERS.register_module()
class MPerClassSampler(SeekableSampler):
    """Yields runs of ``m_per_class`` rows of one class.

    Classes take turns in *rounds*, in which each has one run. Rounds go on from one
    pass to the next, as does each class's walk through its rows, so every class and
    every row comes up in turn.

    Args:
        dataset: The dataset to sample.
        m_per_class: The rows in a run. A smaller class repeats rows.
        batch_size: The loader's batch size. If given, the classes of a batch are
            distinct; those of a global batch too, if there are enough.
        shuffle: Shuffle each round, and each walk through a class.
        labels: Each row's class. By default they are taken from the dataset.
        presharded: Each rank's dataset already holds only its own part.
        seed: The same on every rank.
        dist: ``False`` ignores the process group.

    >>> list(MPerClassSampler('aabbbc', 2, shuffle=False, labels='aabbbc', seed=0))
    [0, 1, 2, 3, 5, 5]
    """

    def __init__(
        self,
        dataset: Sized,
        m_per_class: int,
        batch_size: int | None = None,
        shuffle: bool = True,
        labels: Sequence[Any] | None = None,
        presharded: bool = False,
        seed: int | None = None,
        dist: bool = True,
    ) -> None:
        super().__init__(dataset, seed, presharded, dist)
        self.m_per_class = check_count('m_per_class', m_per_class)
        self.batch_size = batch_size
        self.shuffle = shuffle
        classes = find_classes(dataset, labels)
        ends = np.bincount(classes).cumsum()
        self._members = np.split(classes.argsort(kind='stable'), ends[:-1])
        self._batch_runs = self._count_batch_runs()
        self._global_runs = self._batch_runs * self._shards
        enough_for_all_ranks = len(self._members) >= self._global_runs
        self._window = self._global_runs if enough_for_all_ranks else self._batch_runs
        self._batches = math.ceil(self._most_rows / (self._global_runs * m_per_class))

    def __len__(self) -> int:
        return self._batches * self._batch_runs * self.m_per_class

    def _count_batch_runs(self) -> int:
        if self.batch_size is None:
            return 1
        size, m = check_count('batch_size', self.batch_size), self.m_per_class
        if size % m:
            raise ConfigError(
                f'batch_size={size} is not a multiple of m_per_class={m}. Use '
                f'batch_size={math.ceil(size / m) * m}.'
            )
        classes = len(self._members)
        if size // m > classes:
            raise ConfigError(
                f'batch_size={size} with m_per_class={m} needs {size // m} classes, '
                f'but the dataset has {classes}. Use batch_size={classes * m} or '
                'less, or raise m_per_class.'
            )
        return size // m

    def _iterate(self, epoch: int, start: int) -> Iterator[int]:
        skipped, start = divmod(start, self._batch_runs * self.m_per_class)
        first_run = (epoch * self._batches + skipped) * self._global_runs
        runs = self._runs_from(first_run)
        walks: dict[int, tuple[int, np.ndarray]] = {}
        first = self._shard * self._batch_runs
        for _ in range(skipped, self._batches):
            global_batch = list(itertools.islice(runs, self._global_runs))
            rank_runs = global_batch[first : first + self._batch_runs]
            rows = [row for run in rank_runs for row in self._rows_of(*run, walks)]
            yield from rows[start:]
            start = 0

    def _runs_from(self, first_run: int) -> Iterator[tuple[int, int]]:
        """Yield the (class, round) of every run from ``first_run``, over all ranks."""
        classes = len(self._members)
        first_round, skip = divmod(first_run, classes)
        # A round depends on the one before, except where it begins with a batch.
        period = self._window // math.gcd(classes, self._window)
        order = np.arange(classes)
        for number in itertools.count(first_round - first_round % period):
            if self.shuffle:
                order = self._shuffle_round(number, previous=order)
            if number >= first_round:
                yield from ((label, number) for label in order[skip:].tolist())
                skip = 0

    def _shuffle_round(self, number: int, previous: np.ndarray) -> np.ndarray:
        order = shuffled(len(previous), self._key('round', number))
        if begun := number * len(order) % self._window:
            # Finish the batch that the last round began, with other classes.
            fresh = np.flatnonzero(~np.isin(order, previous[-begun:]))
            head = fresh[: self._window - begun]
            order = np.concatenate([order[head], np.delete(order, head)])
        return order

    def _rows_of(
        self, label: int, round_number: int, walks: dict[int, tuple[int, np.ndarray]]
    ) -> list[int]:
        rows, m = self._members[label], self.m_per_class
        walk, run = divmod(round_number, math.ceil(len(rows) / m))
        if self.shuffle:
            if label not in walks or walks[label][0] != walk:
                order = shuffled(len(rows), self._key('walk', label, walk))
                walks[label] = walk, rows[order]
            rows = walks[label][1]
        return rows.take(np.arange(run * m, (run + 1) * m), mode='wrap').tolist()
