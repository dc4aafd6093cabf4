"""Looks at the start of a stream, since nothing else tells whether rows count once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from mmengine.dist import all_gather_object

from ..compat.dataloader import stop_iterator
from ..errors import ConfigError
from ..loading.digests import row_digests
from ..loading.passes import Passes
from ..ranks import failing_together
from ..seeding import preserve_generators, seed_host
from ..sources.source import IterableSource, Source

EMPTY = 'it is empty. Check its paths and filters.'


def check_stream(source: Source) -> None:
    """Refuse one without a length that is empty, or not sliced. A collective."""
    if isinstance(source.loader, Iterator):
        raise ConfigError(
            'it is an iterator, which can be read only once. Give an IterableDataset, '
            'or any object whose __iter__ starts again.'
        )
    starts = _starts(source)
    if not any(starts):
        raise ConfigError(EMPTY)
    _check_slices(starts)


def check_sized_stream(source: Source) -> None:
    """Refuse one with a length that is not sliced. A collective."""
    if source.loader.num_workers > 1 or source.ranks[1] > 1:
        _check_slices(_starts(source))


def _starts(source: Source) -> list[list[bytes]]:
    """For each rank, a digest of each worker's first batch."""
    workers = getattr(source.loader, 'num_workers', 0)
    if isinstance(source, IterableSource):  # or shuffling would hide the same rows
        source = replace(source, shards_differ=False)
    own = _first_batches(source, workers or 1)
    with failing_together():
        if not workers and own != _first_batches(source, 1):
            _check_only_shuffles(source)
    return all_gather_object(own)


def _check_only_shuffles(source: Source) -> None:
    """Tell a stream that shuffles from one that goes on where it was left."""
    first, second = (len(_first_batches(source, None)) for _ in range(2))
    if first != second or not first:
        raise ConfigError(
            'it goes on where it was left, and so would be scored on a part of its '
            'rows. It must start again at each iter().'
        )


def _check_slices(starts: list[list[bytes]]) -> None:
    if any(len(set(digests)) == 1 < len(digests) for digests in starts):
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
    """A digest of each. A DataLoader's first batches come one from each worker."""
    passes = Passes()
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
