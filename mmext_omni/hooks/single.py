"""For the hooks that the loops register, of which a Runner needs one each."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from mmengine.hooks import Hook
from mmengine.runner import Runner

Kind = TypeVar('Kind', bound=Hook)


def single_hook(
    runner: Runner, kind: type[Kind], make: Callable[[], Kind] | None = None
) -> Kind:
    """The ``kind`` of ``runner``, which gets one if it has none."""
    found = next((hook for hook in runner.hooks if isinstance(hook, kind)), None)
    if found is None:
        runner.register_hook(found := (make or kind)())
    return found
