"""An iterable dataset, or a ready loader, as a source."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from mmengine.logging import print_log

from ..compat.dataloader import stop_iterator, stop_persistent_workers
from ..errors import ConfigError, SampleError, describe
from ..hashing import derive_key
from ..ranks import across_ranks
from .loader import StreamDataLoader
from .order import row_sampler, set_epoch
from .reader import Draw
from .seeding import seed_host
from .source import Source

_END = object()


def length_of(sized: Any) -> int | None:
    """``len(sized)``, or ``None`` if it has no length."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class StreamSource(Source):
    """A source that picks and loads its own rows.

    It is read only when its batch is due, so its ``state_dict`` describes what was
    consumed. Each rank starts its next pass when its own ends, and waits for no other.
    """

    def __init__(self, name: str, is_main: bool, loader: Any) -> None:
        super().__init__(name, is_main)
        self.loader = loader
        self.batch_size = getattr(loader, 'batch_size', None)
        self.rows = self._agree_on(length_of(self.dataset))
        self.pass_length = self._agree_on(length_of(loader))
        if self.pass_length == 0:
            raise ConfigError(
                'its loader has no batch. Check its paths and filters, and that '
                'drop_last does not drop them all.'
            )
        self._batches: Iterator[Any] | None = None
        self._restored = False

    @staticmethod
    def _agree_on(length: int | None) -> int | None:
        least = across_ranks(-1 if length is None else length, 'min')
        most = across_ranks(length or 0, 'max')
        return None if least < 0 else least and most

    def start(self, run_seed: int) -> None:
        self._seed = self.seed_for(run_seed)

    def upcoming(self) -> Iterator[Draw]:
        return repeat(Draw(self.name))

    def consume(self, batch: Any) -> Any:
        while (batch := self._read()) is _END:
            if self.position.batches == 0 and not self._restored:
                raise SampleError(
                    f'source {self.name!r} is empty in pass {self.position.passes} on '
                    f'rank {self.ranks[0]}. It must yield a batch after every iter().'
                )
            self._batches, self._restored = None, False
            self.position.begin_new_pass()
        self.position.batches += 1
        self.position.samples += self.global_batch or 0
        return batch

    def _read(self) -> Any:
        passes, batches = self.position.passes, self.position.batches
        try:
            if self._batches is None:
                batch_sampler = getattr(self.loader, 'batch_sampler', None)
                sampler = getattr(self.loader, 'sampler', None)
                set_epoch(passes, self.loader, sampler, row_sampler(batch_sampler))
                # A DataLoader draws its workers' seeds here.
                seed_host(derive_key(self._seed, self.ranks[0], passes))
                self._batches = iter(self.loader)
            seed_host(derive_key(self._seed, self.ranks[0], passes, batches))
            return next(self._batches, _END)
        except Exception as error:
            raise SampleError(
                f'source {self.name!r}, batch {batches} of pass {passes}: '
                f'{describe(error)}'
            ) from error

    @property
    def _stateful(self) -> Any:
        """Whatever knows the stream's position, if that can be saved."""
        holder = self.loader
        if isinstance(holder, StreamDataLoader) and holder.num_workers == 0:
            holder = holder.dataset
        usable = hasattr(holder, 'state_dict') and hasattr(holder, 'load_state_dict')
        # Only rank 0 writes a checkpoint, and its state is not the others'.
        return holder if usable and self.ranks[1] == 1 else None

    def save_state(self) -> Any:
        """The stream's own ``state_dict``, or ``None``."""
        begun = self.position.batches > 0
        return (
            self._stateful.state_dict()
            if begun and self._stateful is not None
            else None
        )

    def load_state(self, state: Any) -> None:
        """Go on from ``state``, or else from a new pass."""
        if state is not None and self._stateful is not None:
            self._stateful.load_state_dict(state)
            self._restored = True
        elif self.position.batches:
            if self.position.batches != self.pass_length:
                print_log(
                    f'Source {self.name!r} is a stream that cannot seek, so it starts '
                    'a new pass and this resume is not exact. Seeking needs a loader '
                    'with state_dict(), and a single process.',
                    logger='current',
                    level=logging.WARNING,
                )
            self.position.begin_new_pass()

    def side_batches(self) -> Iterator[Any]:
        loader = self.loader
        return iter(loader.twin() if isinstance(loader, StreamDataLoader) else loader)

    def restart(self) -> None:
        if getattr(self.loader, 'num_workers', 0):
            self.close()
            self.position.begin_new_pass()

    def close(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not self.loader:
            stop_iterator(batches)
        stop_persistent_workers(self.loader)
