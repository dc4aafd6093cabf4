"""``EMAHook`` swaps its weights in only from validation hooks, by a private method."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.hooks import EMAHook
from mmengine.runner import Runner


def find_ema_hook(runner: Runner) -> EMAHook | None:
    """The hook whose weights validation sees: of several, the last to swap."""
    return next((h for h in reversed(runner.hooks) if isinstance(h, EMAHook)), None)


@contextmanager
def ema_weights(hook: EMAHook | None) -> Iterator[None]:
    """Give the model the averaged weights inside, if there is a ``hook``."""
    if hook is None:
        yield
        return
    hook._swap_ema_parameters()
    try:
        yield
    finally:
        hook._swap_ema_parameters()
