"""The toolboxes' samplers that never end."""

from __future__ import annotations

from ...compat.ancestry import is_a


def runs_on(sampler: object) -> bool:
    """Whether ``sampler`` keeps one running generator, and ignores ``set_epoch``."""
    multi_source = 'mmdet.MultiSourceSampler', 'mmpose.MultiSourceSampler'
    return is_a(sampler, 'mmengine.InfiniteSampler', *multi_source)
