"""Tells the model which source its batch came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# A plain global, so that the threads of autograd and DataParallel see it too.
_current: str | None = None
_row_sources: Sequence[str] = ()


def current_source() -> str | None:
    """Return the name of the source, or evaluation set, of the current batch.

    It is ``None`` for a batch that combines sources, for the stock validation or
    test set, and outside an iteration.
    """
    return _current


class using_source:
    """A context in which ``current_source()`` returns ``name``.

    It is entered several times in each step, and a class costs less than a generator.
    """

    __slots__ = '_name', '_outer'

    def __init__(self, name: str | None) -> None:
        self._name = name

    def __enter__(self) -> None:
        global _current
        self._outer, _current = _current, self._name

    def __exit__(self, *_: object) -> None:
        global _current
        _current = self._outer


def row_sources() -> Sequence[str]:
    """Return each sample's source, if the batch was collated from several sources."""
    return _row_sources


@contextmanager
def using_row_sources(names: Sequence[str]) -> Iterator[None]:
    """Make ``row_sources()`` return ``names`` in a ``with`` block."""
    global _row_sources
    outer, _row_sources = _row_sources, names
    try:
        yield
    finally:
        _row_sources = outer
