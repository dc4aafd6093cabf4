"""Recognises other projects' classes by name, so that none has to be imported."""

from __future__ import annotations

#: The packages whose classes keep mmengine's conventions. Toolboxes add their own.
STOCK_PACKAGES = {'mmengine', 'mmcv'}


def is_stock(kind: object) -> bool:
    """Return whether ``kind`` is from mmengine or a toolbox, and not from a user."""
    return _package_of(kind) in STOCK_PACKAGES


def is_a(thing: object, *names: str) -> bool:
    """Return whether a class or object descends from any of ``names``.

    Each name has the form ``'package.Class'``.
    """
    return any(name in names for name in ancestors(thing))


def ancestors(thing: object) -> list[str]:
    """List the bases of a class or an object as ``'package.Class'``, nearest first."""
    kind = thing if isinstance(thing, type) else type(thing)
    return [f'{_package_of(base)}.{base.__name__}' for base in kind.__mro__]


def owner_of(kind: type, method: str) -> str:
    """Return the ``'package.Class'`` that gives a class its ``method``."""
    return ancestors(next(base for base in kind.__mro__ if method in vars(base)))[0]


def keeps_stock(thing: object, *methods: str) -> bool:
    """Return whether an object gets all of ``methods`` from mmengine or a toolbox."""
    owners = (owner_of(type(thing), method) for method in methods)
    return all(owner.partition('.')[0] in STOCK_PACKAGES for owner in owners)


def _package_of(kind: object) -> str:
    return getattr(kind, '__module__', '').partition('.')[0]
