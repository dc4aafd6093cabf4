"""The toolboxes' samplers that never end."""

from __future__ import annotations

from ...compat.ancestry import is_a
from ...settings import type_name


def runs_on(sampler: object) -> bool:
    """Whether ``sampler`` keeps one running generator, and ignores ``set_epoch``."""
    multi_source = 'mmdet.MultiSourceSampler', 'mmpose.MultiSourceSampler'
    return is_a(sampler, 'mmengine.InfiniteSampler', *multi_source)


def has_fixed_size(batch_sampler: object) -> bool:
    """Whether its config names one whose batches are short only as a pass ends."""
    return type_name(batch_sampler) in ('BatchSampler', 'AspectRatioBatchSampler')
