"""Tells the model which source its batch came from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

# A plain global, so that the threads of autograd and DataParallel see it too.
_current: str | None = None


def current_source() -> str | None:
    """The name of the source, or evaluation set, of the batch in hand.

    It is ``None`` for a batch that combines sources, for the stock validation or
    test set, and outside an iteration.
    """
    return _current


@contextmanager
def using_source(name: str | None) -> Iterator[None]:
    """Make ``current_source()`` return ``name`` inside."""
    global _current
    outer, _current = _current, name
    try:
        yield
    finally:
        _current = outer
