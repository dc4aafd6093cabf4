"""What is known of the OpenMMLab toolboxes' ways. None of them is imported."""

from __future__ import annotations

_TOOLBOXES = ('mmdet', 'mmseg', 'mmpose', 'mmpretrain', 'mmaction')


def is_stock(kind: object) -> bool:
    """Whether ``kind`` is mmengine's or a toolbox's own class, and not a user's."""
    return _package_of(kind) in ('mmengine', *_TOOLBOXES)


def runs_on(sampler: object) -> bool:
    """Whether ``sampler`` keeps one running generator, and ignores ``set_epoch``."""
    return _descends_from(type(sampler), 'InfiniteSampler', 'MultiSourceSampler')


def _package_of(kind: object) -> str:
    return getattr(kind, '__module__', '').partition('.')[0]


def _descends_from(kind: type, *names: str) -> bool:
    return any(base.__name__ in names and is_stock(base) for base in kind.__mro__)
