"""Reads the draws of any sampler, from any position."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import BatchSampler

from ..sources.sizes import length_of
from ..sources.source import IndexedSource, PassKind, row_sampler, set_epoch
from ..utils.errors import ConfigError, SampleError, log
from ..utils.hashing import derive_key, hash_at
from ..utils.seeding import seed_host
from ..utils.settings import type_name

Rows = Sequence[Any]
#: mmengine's samplers list every row, at about 50 bytes each and on every rank.
MOST_LISTED_ROWS = 2 * 10**8


class Draw(NamedTuple):
    """One batch of a source, before anything is loaded."""

    source: str
    pass_index: int = 0
    #: How many rows this rank has drawn earlier in the pass.
    offset: int = 0
    #: ``None`` for a stream, which picks its own rows.
    rows: Rows | None = None


class SamplerOrder:
    """The draws of a source, as its sampler gives them."""

    def __init__(self, source: IndexedSource) -> None:
        self._source = source
        self._length = source.pass_length or 0
        self._batch_sampler = source.batch_sampler
        self._sampler = sampler = row_sampler(source.batch_sampler)
        self._stated_length = length_of(source.batch_sampler)
        if source.fills_short_batches:
            self._stated_length = self._stated_length or 1
        self._key = derive_key(source.seed, 'sampler')
        self._seek = getattr(sampler, 'iter_from', None)
        is_listing = type(sampler) in (DefaultSampler, InfiniteSampler)
        if is_listing and len(source.dataset) > MOST_LISTED_ROWS:
            rows = len(source.dataset)
            raise ConfigError(
                f'source {source.name!r} has {rows:,} rows, and {type_name(sampler)} '
                f'can list up to {MOST_LISTED_ROWS:,}. Give it sampler=dict(type='
                "'OmniSampler'), which lists none."
            )
        # These use no global generator, and so can skip rows in bulk.
        self._can_skip = type(source.batch_sampler) is BatchSampler and (
            self._seek is not None or is_listing
        )

    def one_pass(self, pass_index: int) -> Iterator[Draw]:
        """Yield all the sampler's draws, in the epoch that its owner has set."""
        offset = 0
        for rows in self._seeded(self._batch_sampler, pass_index):
            yield Draw(self._source.name, pass_index, offset, rows)
            offset += len(rows)

    def passes(self, first_pass: int, skip: int) -> Iterator[Draw]:
        """Yield the draws of pass after pass, from batch ``skip`` of ``first_pass``.

        Every pass has ``pass_length`` on all ranks, so one position describes them all.
        """
        first = first_pass * self._length + skip
        expected = offset = 0
        read = {
            PassKind.REGULAR: self._regular,
            PassKind.RUNS_ON: self._running_on,
            PassKind.UNTRIED: self._untried,
        }
        for place, rows in read[self._source.pass_kind](first):
            pass_index, number = divmod(place, self._length)
            if number == 0 or place != expected:  # only whole batches are skipped
                offset = number * (self._source.batch_size or 0)
            if place >= first:
                yield Draw(self._source.name, pass_index, offset, rows)
            expected = place + 1
            offset += len(rows)

    # These three yield batches with their place in the run, from `first` or before.

    def _regular(self, first: int) -> Iterator[tuple[int, Rows]]:
        """Yield the batches of a sampler whose every epoch is a pass."""
        for epoch in itertools.count(first // self._length):
            start = self._start_in(epoch, first)
            yield from self._rest_of_pass(epoch, self._open(epoch, start), start)

    def _running_on(self, first: int) -> Iterator[tuple[int, Rows]]:
        """Yield the sampler's epochs one after another, wherever the passes end."""
        start = first if self._can_skip else 0
        later = self._epochs(itertools.count(1))
        return enumerate(itertools.chain(self._open(0, start), later), start)

    def _untried(self, first: int) -> Iterator[tuple[int, Rows]]:
        """Yield regular passes while the sampler keeps to its stated length.

        If its first epoch has another length, or its ``len`` changes, run on instead.
        """
        count = 0
        for count, rows in enumerate(self._open(0), 1):
            yield count - 1, rows
        epochs = itertools.count(1)
        batches: Iterator[Rows] = iter(())
        if count == self._stated_length:
            yield from self._rest_of_pass(0, batches, count)
            for epoch in epochs:
                start = self._start_in(epoch, first)
                batches = self._open(epoch, start)
                if len(self._batch_sampler) != self._stated_length:
                    batches = self._open(epoch) if start else batches
                    count = epoch * self._length
                    break
                if epoch >= first // self._length:
                    yield from self._rest_of_pass(epoch, batches, start)
        self._warn_of_length('It runs on across passes, and a resume replays them all.')
        yield from enumerate(itertools.chain(batches, self._epochs(epochs)), count)

    def _start_in(self, epoch: int, first: int) -> int:
        """Count the batches to skip in a regular pass, to reach ``first``."""
        skip = first - epoch * self._length
        return skip if self._can_skip and 0 < skip < (self._stated_length or 0) else 0

    def _rest_of_pass(
        self, epoch: int, batches: Iterator[Rows], count: int
    ) -> Iterator[tuple[int, Rows]]:
        """Yield the rest of a pass after ``count`` batches.

        A rank with too few batches starts the same epoch again.
        """
        begin, length = epoch * self._length, self._length
        for rows in itertools.islice(batches, length - count):
            yield begin + count, rows
            count += 1
        # This also lets a sampler run its clean-up, as at the end of a stock epoch.
        if next(batches, None) is not None or count != self._stated_length:
            self._warn_of_length('This pass is cut or padded to that length.')
        again = self._epochs(itertools.repeat(epoch))
        yield from zip(range(begin + count, begin + length), again)

    def _epochs(self, epochs: Iterable[int]) -> Iterator[Rows]:
        for epoch in epochs:
            rows = None
            for rows in self._open(epoch):
                yield rows
            if rows is None:
                raise SampleError(
                    f'source {self._source.name!r}: its sampler yields no batch in '
                    f'pass {epoch}. It must start again at each iter().'
                )

    def _open(self, epoch: int, start: int = 0) -> Iterator[Rows]:
        """Start an epoch of the sampler at batch ``start``."""
        seed_host(hash_at(self._key, epoch))
        set_epoch(epoch, self._batch_sampler)
        if not self._can_skip:
            batches = self._seeded(self._batch_sampler, epoch)
        else:
            size, seek = self._batch_sampler.batch_size, self._seek
            first = start * size
            rows = seek(first) if seek else itertools.islice(self._sampler, first, None)
            batches = iter(BatchSampler(rows, size, self._batch_sampler.drop_last))
        return self._filled(batches) if self._source.fills_short_batches else batches

    def _filled(self, batches: Iterator[Rows]) -> Iterator[Rows]:
        """Fill up each short batch with the first rows of the pass."""
        # Even if `drop_last` leaves no batch, since there are fewer rows than one has.
        for rows in itertools.chain([next(batches, [])], batches):
            lacking = (self._source.batch_size or 0) - len(rows)
            if lacking > 0:
                first = itertools.islice(itertools.cycle(self._sampler), lacking)
                rows = [*rows, *first]
            yield rows

    def _seeded(self, batch_sampler: Iterable[Rows], epoch: int) -> Iterator[Rows]:
        """Make a sampler that draws from the global generators repeatable."""
        key = hash_at(self._key, epoch)
        seed_host(key)
        batches = iter(batch_sampler)
        for number in itertools.count():
            if not self._can_skip:
                seed_host(hash_at(key, number))
            if (rows := next(batches, None)) is None:
                return
            yield list(rows)

    def _warn_of_length(self, consequence: str) -> None:
        log(
            f'The batch sampler of source {self._source.name!r} does not yield the '
            f'{self._stated_length} batches that its len() said. {consequence}'
        )
