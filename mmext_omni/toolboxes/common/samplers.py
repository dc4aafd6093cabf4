"""The toolboxes' samplers that never end."""

from __future__ import annotations

from ...compat.ancestry import is_a
from ...utils.settings import type_name
from ..registry import all_rows, is_listed


def is_infinite_sampler(sampler: object) -> bool:
    """Whether ``sampler`` keeps one running generator, and ignores ``set_epoch``."""
    return is_a(sampler, 'mmengine.InfiniteSampler') or is_listed(
        'infinite_samplers', sampler
    )


def has_fixed_size(batch_sampler: object) -> bool:
    """Whether its config names one whose batches are short only as a pass ends."""
    return type_name(batch_sampler) in (
        'BatchSampler',
        *all_rows('fixed_size_batch_samplers'),
    )
