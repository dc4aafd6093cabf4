"""Lets a checkpoint be written between two hooks, and still resume exactly.

A hook may save after an iteration, but before the schedulers or the EMA have followed
it. The checkpoint then lists the hook calls that are pending, and a resume makes
them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..compat.loops import set_progress
from ..toolboxes.common.hooks import follows_training
from ..utils.patching import overriding
from ..utils.settings import Settings, type_name
from ..utils.tensors import scalars_of

#: For each tracked stage, the earlier stage after which it is due.
_DUE_AFTER = dict(
    after_train_iter='before_train_iter',
    after_train_epoch='before_train_epoch',
    after_val_epoch='before_val_epoch',
)


class PendingHookCalls:
    """The stages that have ended for the run, but not yet for some hook.

    It tracks only the hooks that follow training: those of schedulers and EMAs.

    Attributes:
        ended: The stages that a run resumed from this point would not repeat.
        metrics: The results of the validation under way, once it has any.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        #: For each tracked hook, the stages that have begun for it and not ended.
        self._due: dict[Hook, set[str]] = {
            hook: set() for hook in runner.hooks if follows_training(hook)
        }
        self.ended: list[str] = []
        self.metrics: Settings | None = None

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Record each call of the tracked hooks while the context is open."""
        with ExitStack() as stack:
            for hook, due in self._due.items():
                for after, before in _DUE_AFTER.items():
                    begin = _and_then(getattr(hook, before), partial(due.add, after))
                    end = _and_then(getattr(hook, after), partial(due.discard, after))
                    stack.enter_context(overriding(hook, **{before: begin, after: end}))
            yield

    def state_dict(self) -> dict[str, Any]:
        stages = {
            type_name(hook): pending
            for hook, due in self._due.items()
            if (pending := [stage for stage in self.ended if stage in due])
        }
        metrics = scalars_of(self.metrics) if stages and self.metrics else None
        return dict(stages=stages, metrics=metrics)

    def load_state_dict(self, state: Settings) -> None:
        runner, loop = self._runner, self._runner.train_loop
        epoch, iteration = runner.epoch, runner.iter
        for hook in self._due:
            stages = state['stages'].get(type_name(hook), ())
            if 'after_val_epoch' in stages:
                hook.after_val_epoch(runner, state['metrics'])
            if 'after_train_iter' in stages:
                set_progress(loop, epoch, iteration - 1)
                hook.after_train_iter(runner, loop.iter - epoch * len(loop.dataloader))
            if 'after_train_epoch' in stages:
                set_progress(loop, epoch - 1, iteration)
                hook.after_train_epoch(runner)
            set_progress(loop, epoch, iteration)


def _and_then(
    method: Callable[..., None], callback: Callable[[], None]
) -> Callable[..., None]:
    @wraps(method)
    def call(*args: object, **kwargs: object) -> None:
        method(*args, **kwargs)
        callback()

    return call
