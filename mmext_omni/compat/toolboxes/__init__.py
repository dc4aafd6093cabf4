"""What is known of the OpenMMLab toolboxes' ways. None of them is imported."""

from __future__ import annotations

_TOOLBOXES = ('mmdet', 'mmseg', 'mmpose', 'mmpretrain', 'mmaction')


def is_stock(kind: object) -> bool:
    """Whether ``kind`` is mmengine's or a toolbox's own class, and not a user's."""
    return _package_of(kind) in ('mmengine', 'mmcv', *_TOOLBOXES)


def is_a(thing: object, *names: str) -> bool:
    """Whether a class or an object descends from ``'package.Class'``, of ``names``."""
    kind = thing if isinstance(thing, type) else type(thing)
    return any(f'{_package_of(base)}.{base.__name__}' in names for base in kind.__mro__)


def runs_on(sampler: object) -> bool:
    """Whether ``sampler`` keeps one running generator, and ignores ``set_epoch``."""
    multi_source = 'mmdet.MultiSourceSampler', 'mmpose.MultiSourceSampler'
    return is_a(sampler, 'mmengine.InfiniteSampler', *multi_source)


def _package_of(kind: object) -> str:
    return getattr(kind, '__module__', '').partition('.')[0]
