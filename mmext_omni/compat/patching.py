"""Changes another project's object for a while, where it offers no other way in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object, and not its class, this attribute inside."""
    had_own, former = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_own:
            setattr(owner, name, former)
        else:
            delattr(owner, name)
