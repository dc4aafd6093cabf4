"""Reads the index batches of any sampler, from any position."""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.logging import print_log
from torch.utils.data import BatchSampler

from ..errors import SampleError
from ..hashing import derive_key, hash_at
from ..samplers import SeekableSampler
from .reader import Draw
from .seeding import seed_host

_END = object()


def row_sampler(batch_sampler: Any) -> Any:
    """The sampler under ``batch_sampler``, or itself if it has none."""
    return getattr(batch_sampler, 'sampler', batch_sampler)


def set_epoch(epoch: int, *targets: Any) -> None:
    """Call ``set_epoch`` on each of ``targets`` that has it, once."""
    for target in {id(target): target for target in targets}.values():
        if hasattr(target, 'set_epoch'):
            target.set_epoch(epoch)


def copy_sampler(sampler: Any, dataset: Any) -> Any:
    """A copy of ``sampler`` that shares nothing with it but ``dataset``."""
    memo = {id(dataset): dataset}
    if type(rows := row_sampler(sampler)) is InfiniteSampler:  # holds a generator
        memo[id(rows)] = InfiniteSampler(dataset, rows.shuffle, rows.seed)
    return copy.deepcopy(sampler, memo)


def is_endless(batch_sampler: Any, dataset: Any) -> bool:
    """Whether the sampler yields more than its ``len``, or has none."""
    sampler = row_sampler(batch_sampler)
    if isinstance(sampler, SeekableSampler) or type(sampler) is DefaultSampler:
        return False
    if isinstance(sampler, InfiniteSampler):
        return True
    try:
        length = len(sampler)
        probe = copy_sampler(sampler, dataset)
    except (TypeError, NotImplementedError):  # no length, or a running generator
        return True
    return next(itertools.islice(probe, length, None), _END) is not _END


class BatchOrder:
    """A source's draws, pass after pass, with exactly ``pass_length`` in each.

    That length is the same on all ranks, so one position describes them all. A rank
    whose sampler ends early goes round its pass again.
    """

    def __init__(
        self, name: str, batch_sampler: Any, pass_length: int, endless: bool, seed: int
    ) -> None:
        self._name = name
        self._batch_sampler = batch_sampler
        self._sampler = sampler = row_sampler(batch_sampler)
        self._pass_length = pass_length
        self._endless = endless
        self._key = derive_key(seed, 'sampler')
        # These use no global generator, and so can skip rows in bulk.
        self._can_skip = type(batch_sampler) is BatchSampler and (
            hasattr(sampler, 'iter_from')
            or type(sampler) in (DefaultSampler, InfiniteSampler)
        )

    def draws(self, first_pass: int, skip: int) -> Iterator[Draw]:
        """All draws, from batch ``skip`` of ``first_pass`` on."""
        if self._endless:
            batches = self._batches(0, first_pass * self._pass_length, skip)
        for pass_index in itertools.count(first_pass):
            if not self._endless:
                batches = self._batches(pass_index, 0, skip)
            offset = 0
            for number in range(self._pass_length):
                size, rows = next(batches)
                if number >= skip:
                    yield Draw(self._name, pass_index, offset, rows)
                offset += size
            skip = 0
            if not self._endless:
                self._check_exhausted()

    def _batches(
        self, epoch: int, drop: int, skip: int
    ) -> Iterator[tuple[int, Sequence[Any] | None]]:
        """Endless (size, rows) after ``drop`` batches; rows only after ``skip``."""
        start = drop + skip
        if self._can_skip and (self._endless or start < len(self._batch_sampler)):
            yield from itertools.repeat((self._batch_sampler.batch_size, None), skip)
            batches = self._cycle(epoch, start)
        else:
            batches = itertools.islice(self._cycle(epoch, 0), drop, None)
        for rows in batches:
            yield len(rows), rows

    def _cycle(self, epoch: int, start: int) -> Iterator[Sequence[Any]]:
        while True:
            rows = None
            self._current = self._open(epoch, start)
            for rows in self._current:
                yield rows
            if rows is None:
                raise SampleError(
                    f'source {self._name!r}: its sampler yields no batch in pass '
                    f'{epoch}. It must start again at each iter().'
                )
            start = 0
            epoch += self._endless

    def _open(self, epoch: int, start: int) -> Iterator[Sequence[Any]]:
        key = hash_at(self._key, epoch)
        seed_host(key)
        set_epoch(epoch, self._batch_sampler, self._sampler)
        if not self._can_skip:
            return _seed_each(iter(self._batch_sampler), key)
        size, drop_last = self._batch_sampler.batch_size, self._batch_sampler.drop_last
        if hasattr(self._sampler, 'iter_from'):
            rows = self._sampler.iter_from(start * size)
        else:
            rows = itertools.islice(self._sampler, start * size, None)
        return iter(BatchSampler(rows, size, drop_last))

    def _check_exhausted(self) -> None:
        # This also lets a sampler run its clean-up, as at the end of a stock epoch.
        went_round = len(self._batch_sampler) < self._pass_length
        if next(self._current, None) is not None and not went_round:
            print_log(
                f'The batch sampler of source {self._name!r} does not yield the '
                f'{self._pass_length} batches that its len() says. Each pass is cut '
                'or padded to that length.',
                logger='current',
                level=logging.WARNING,
            )


def _seed_each(batches: Iterator[Any], key: int) -> Iterator[list[Any]]:
    """Make a sampler that draws from the global generators repeatable."""
    for number in itertools.count():
        seed_host(hash_at(key, number))
        if (rows := next(batches, None)) is None:
            return
        yield list(rows)
