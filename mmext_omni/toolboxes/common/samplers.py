"""Recognises the toolboxes' endless samplers and fixed-size batch samplers."""

from __future__ import annotations

from ...compat.ancestry import is_a
from ...utils.settings import type_name
from ..registry import all_rows, is_listed


def is_infinite_sampler(sampler: object) -> bool:
    """Return whether ``sampler`` never ends, and ignores ``set_epoch``."""
    is_mmengines = is_a(sampler, 'mmengine.InfiniteSampler')
    return is_mmengines or is_listed('infinite_samplers', sampler)


def has_fixed_size(batch_sampler: object) -> bool:
    """Return whether a batch sampler's batches are short only as a pass ends."""
    kinds = ('BatchSampler', *all_rows('fixed_size_batch_samplers'))
    return type_name(batch_sampler) in kinds
