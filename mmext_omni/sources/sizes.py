"""Measures a source for training, with collectives, so that all ranks agree."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler

from ..compat.ancestry import is_stock
from ..compat.easycv import is_split_by_rank
from ..distributed.collectives import across_ranks
from ..samplers import MPerClassSampler, SeekableSampler
from ..toolboxes.common.samplers import is_infinite_sampler
from ..utils.errors import ConfigError
from ..utils.seeding import preserve_generators
from .parse import check_not_empty
from .source import (
    IndexedSource,
    IterableSource,
    PassKind,
    Source,
    clone_loader,
    row_sampler,
)

_AS_GOOD_AS_ENDLESS = 10**10


def length_of(sized: Any) -> int | None:
    """Return ``len(sized)``, or ``None`` if it has no length."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def is_presharded(source: Source) -> bool:
    """Return whether each rank's dataset holds only its own part."""
    sampler = getattr(source.loader, 'sampler', None)
    if isinstance(source, IndexedSource):
        sampler = row_sampler(source.batch_sampler)
    rows = len(source.dataset)
    uneven = across_ranks(rows, 'min') != across_ranks(rows, 'max')
    return uneven or bool(
        getattr(sampler, 'presharded', False) or is_split_by_rank(source.dataset)
    )


def measure(source: Source) -> Source:
    """Return ``source`` with its number of rows and the length of its passes."""
    if isinstance(source, IndexedSource):
        return _measure_rows(source)
    rows = _longest(length_of(source.dataset))
    length = _longest(length_of(source.loader))
    if isinstance(source, IterableSource) and source.batch_size is None:
        rows = None  # its length counts batches
    if length == 0:
        raise ConfigError(
            'its loader has no batch. Check its paths and filters, and that drop_last '
            'does not drop them all.'
        )
    return replace(source, rows=rows, pass_length=length)


def _longest(length: int | None) -> int | None:
    """Return the longest length of all ranks; ``None``, or else 0, if any has that."""
    shortest = across_ranks(-1 if length is None else length, 'min')
    longest = across_ranks(length or 0, 'max')
    if shortest < 0:
        return None
    return longest if shortest else 0


def _measure_rows(source: IndexedSource) -> IndexedSource:
    check_not_empty(source.dataset)
    presharded = is_presharded(source)
    local_rows = len(source.dataset)
    rows = across_ranks(local_rows, 'sum') if presharded else local_rows
    check_sampler(row_sampler(source.batch_sampler), presharded, source.batch_size)
    length, pass_kind = count_pass(source, rows)
    longest = _longest(max(length, int(source.fills_short_batches)))
    if not longest:
        raise ConfigError(
            f'its {rows} rows fill no batch of {source.batch_size} on each of '
            f'{source.ranks[1]} rank(s). Lower batch_size, or set drop_last=False.'
        )
    source = replace(source, presharded=presharded, local_rows=local_rows)
    return replace(source, rows=rows, pass_length=longest, pass_kind=pass_kind)


def count_pass(source: IndexedSource, rows: int) -> tuple[int, PassKind]:
    """Count this rank's batches in a pass over ``rows``, and say what kind it is."""
    batches, sampler = source.batch_sampler, row_sampler(source.batch_sampler)
    by_rows = math.ceil(rows / source.global_batch) if source.global_batch else None
    if is_infinite_sampler(sampler) or length_of(sampler) is None:
        return by_rows or len(batches), PassKind.RUNS_ON
    known_rows = isinstance(sampler, SeekableSampler) or is_stock(type(sampler))
    if known_rows and (type(batches) is BatchSampler or is_stock(type(batches))):
        return len(batches), PassKind.REGULAR
    # An endless sampler's length means nothing. Where taking it for a pass would make
    # a difference, a clone of the sampler is read to its end.
    in_doubt = not known_rows and by_rows != len(batches)
    if by_rows and across_ranks(in_doubt, 'max') and _outruns_its_length(source):
        return by_rows, PassKind.RUNS_ON
    return len(batches), PassKind.UNTRIED


def _outruns_its_length(source: IndexedSource) -> bool:
    with preserve_generators():
        if (clone := clone_loader(source)) is None:
            return False
        rows = row_sampler(clone.batch_sampler)
        beyond = itertools.islice(rows, len(rows), None)
        return len(rows) > _AS_GOOD_AS_ENDLESS or any(True for _ in beyond)


def check_sampler(sampler: object, presharded: bool, batch_size: int | None) -> None:
    """Refuse a sampler that does not fit its dataset or its loader."""
    splits = getattr(sampler, 'world_size', getattr(sampler, 'num_replicas', 1)) > 1
    if presharded and splits and not getattr(sampler, 'presharded', False):
        raise ConfigError(
            f'each rank holds its own part, which {type(sampler).__name__} would '
            "split again. Use sampler=dict(type='OmniSampler', presharded=True)."
        )
    if not isinstance(sampler, MPerClassSampler):
        return
    if sampler.batch_size not in (None, batch_size):
        raise ConfigError(
            f'its batch_size is {batch_size}, but that of its MPerClassSampler is '
            f'{sampler.batch_size}. Make them equal.'
        )
