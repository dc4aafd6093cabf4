"""Reads a source that picks and loads its own rows."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..compat.dataloader import (
    has_shuffle_buffer,
    stop_iterator,
    stop_persistent_workers,
)
from ..compat.webdataset import seeded_stages, set_epoch_of_stages
from ..planning.cursor import Position
from ..sources.source import IterableSource, Source, row_sampler, set_epoch
from ..utils.errors import SampleError, describe_error, log
from ..utils.hashing import derive_key
from .augmenters import seeder_of
from .iterables import IterableLoader
from .overlap import OverlapCheck
from .prefetch import DevicePrefetcher, prefetch
from .waits import waiting_for

_END = object()


class Stream:
    """A ready loader, or an iterable dataset, pass after pass.

    It is read only when its batch is due. Each rank starts its next pass when its
    current pass ends, and waits for no other rank.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._loader, self._device = source.loader, source.device
        if type(self._loader) is DevicePrefetcher:
            self._loader, self._device = source.loader.loader, source.loader.device
        #: The loader or the dataset that can save the stream's state, if either can.
        self._stateful = self._loader
        if isinstance(source, IterableSource):
            self._loader = IterableLoader(source)
            self._stateful = None if source.loader.num_workers else source.dataset
        methods = ('state_dict', 'load_state_dict')
        if not all(hasattr(self._stateful, method) for method in methods):
            self._stateful = None
        self.overlap = OverlapCheck(source)
        #: The open pass, as it is loaded and as it arrives on the device.
        self._batches: Iterator[object] | None = None
        self._arriving: Iterator[object] = iter(())
        #: The state that was loaded, until the stream has been opened.
        self._loaded_state: Any = None
        self._was_opened = False

    def open(self, pass_index: int) -> Iterator[object]:
        """Start a pass, and return its batches as they are loaded."""
        self._set_epoch(pass_index)
        return iter(self._loader)

    def _set_epoch(self, pass_index: int) -> None:
        batch_sampler = getattr(self._loader, 'batch_sampler', None)
        dataset = getattr(self._loader, 'dataset', None)
        stream = dataset if isinstance(dataset, IterableDataset) else None
        follows_epoch = hasattr(stream, 'set_epoch') or any(seeded_stages(stream))
        if type(self._loader) is DataLoader and follows_epoch:
            stop_persistent_workers(self._loader)  # whose copies would miss the call
        set_epoch(pass_index, self._loader, row_sampler(batch_sampler), stream)
        set_epoch_of_stages(self._loader, pass_index)

    def read(self, position: Position, seed: int) -> tuple[object, Position]:
        """Return the batch at ``position``, and the position after it."""
        source = self._source
        # A state from the end of a pass may say that nothing is left.
        may_be_empty = not self._was_opened and self._loaded_state is not None
        while (batch := self._next(position, seed)) is _END:
            if position.batches == 0 and not may_be_empty:
                raise SampleError(
                    f'source {source.name!r} is empty in pass {position.passes} on '
                    f'rank {source.ranks[0]}. It must yield a batch after every iter().'
                )
            self._batches = None
            position = position.on_new_pass()
            may_be_empty = False
        self.overlap.record(batch)
        batch = batch if source.labels is None else source.labels(batch)
        position = position.after(source.global_batch or 0)
        if self._has_run_out():
            self.close()
            position = position.on_new_pass()
        return batch, position

    def _has_run_out(self) -> bool:
        """Return whether a stateful dataset has just yielded the last of its pass.

        After a short last batch, the dataset's state may be that of its next pass.
        """
        is_ours = isinstance(self._loader, IterableLoader)
        return is_ours and self._stateful is not None and self._loader.has_run_out

    def _next(self, position: Position, seed: int) -> object:
        passes, batches, _ = position
        rank, seed_generators = self._source.ranks[0], seeder_of(self._source.dataset)
        where = f'source {self._source.name!r}, batch {batches} of pass {passes}'
        try:
            with waiting_for(lambda: where):
                if self._batches is None:
                    # A DataLoader draws its workers' seeds when it is opened.
                    seed_generators(derive_key(seed, rank, passes))
                    self._batches = self.open(passes)
                    self._was_opened = True
                    # Read ahead, a state would be past a batch not yet trained on.
                    ahead = self._stateful is None
                    self._arriving = prefetch(self._batches, self._device, ahead)
                seed_generators(derive_key(seed, rank, passes, batches))
                return next(self._arriving, _END)
        except Exception as error:
            raise SampleError(f'{where}: {describe_error(error)}') from error

    def state_dict(self) -> Any:
        """Return a copy of the stream's state, if it has a state and has begun."""
        if not self._was_opened or self._stateful is None:
            return self._loaded_state
        return copy.deepcopy(self._stateful.state_dict())

    def seek(self, position: Position, state: Any) -> Position:
        """Go on from ``state``, or else from a new pass, and return that position."""
        name, rank = self._source.name, self._source.ranks[0]
        if state is not None and self._stateful is not None:
            # First, since in Hugging Face's datasets a state belongs to an epoch.
            self._set_epoch(position.passes)
            set_epoch(position.passes, self._stateful)
            self._stateful.load_state_dict(copy.deepcopy(state))
            self._loaded_state = state
            self._was_opened = False
            if has_shuffle_buffer(self._source.dataset) and position.batches:
                log(
                    f'Source {name!r} may lose the rows of its shuffle buffer, which '
                    "Hugging Face's state leaves out. Then this resume is not exact."
                )
            return position
        if position.batches not in (0, self._source.pass_length):
            cause = (
                "cannot seek. That needs a loader with state_dict(), as torchdata's "
                'StatefulDataLoader has, or a dataset with one and no workers'
                if self._stateful is None
                else f'has no stored state for rank {rank} of {self._source.ranks[1]}'
            )
            # Other ranks than 0 log only errors.
            is_error = self._stateful is not None and rank > 0
            log(
                f'Source {name!r} is a stream that {cause}. It starts a new pass, and '
                'this resume is not exact.',
                logging.ERROR if is_error else logging.WARNING,
            )
        return position.on_new_pass()

    def close(self) -> None:
        """End the stream's workers."""
        batches, self._batches = self._batches, None
        self._arriving = iter(())
        if batches is not self._loader:
            stop_iterator(batches)
        stop_persistent_workers(self._loader)
