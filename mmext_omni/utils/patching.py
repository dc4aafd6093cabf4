"""Changes another project's object for a while, where it offers no other way in.

docs/architecture.md lists every use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def overriding(owner: object, /, **attributes: object) -> Iterator[None]:
    """Set ``attributes`` on one object, and not its class, for the context."""
    originals = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in originals:
                setattr(owner, name, originals[name])
            else:
                delattr(owner, name)


def intercepting(
    owner: object, method: str, interceptor: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Return a context that sends each call of a method through ``interceptor``.

    The interceptor is given the method as it was, and then the call's arguments.

    >>> from argparse import Namespace
    >>> dog = Namespace(bark=lambda: 'woof')
    >>> with intercepting(dog, 'bark', lambda bark: bark().upper()):
    ...     dog.bark()
    'WOOF'
    """
    return overriding(owner, **{method: partial(interceptor, getattr(owner, method))})
