"""Puts a train loop's state into checkpoints."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import EMAHook, Hook, ParamSchedulerHook
from mmengine.runner import Runner

from ..checkpointing.early_stopping import EarlyStoppingState
from ..checkpointing.format import store_state
from ..checkpointing.run import RunState
from ..compat.toolboxes import is_stock
from ..loading.training import TrainingFeed
from ..settings import Settings
from .turn import OwedTurns


class ResumeHook(Hook):
    """Registered by the Omni train loops themselves.

    It runs first, so it notes that an epoch or a validation is over before any other
    hook can save a checkpoint.

    Args:
        runner, feed, epoch_length: As for ``RunState``.
    """

    priority = 'HIGHEST'

    def __init__(
        self, runner: Runner, feed: TrainingFeed, epoch_length: int | None
    ) -> None:
        self._has_epochs = epoch_length is not None
        self._owed = OwedTurns(runner)
        self._stopping = EarlyStoppingState(runner)
        parts = dict(owed=self._owed, early_stopping=self._stopping)
        self.state = RunState(runner, feed, epoch_length, parts)  # type: ignore[arg-type]
        self._feed = feed
        feed.may_save_in_hand = lambda: any(map(_acts_before_iterations, runner.hooks))

    def join(self, runner: Runner) -> None:
        """Take part in ``runner``'s run, and restore it if it was resumed."""
        if self not in runner.hooks:
            runner.register_hook(self)
            self._owed.watch(ParamSchedulerHook, EMAHook)
        self.state.restore()

    def before_train_iter(self, runner: Runner, *args: object, **kw: object) -> None:
        self._stopping.note(None)

    def after_train_epoch(self, runner: Runner) -> None:
        if self._has_epochs:
            self.state.epochs_done = runner.epoch + 1

    def before_val(self, runner: Runner) -> None:
        self._owed.metrics = None

    def after_val_epoch(self, runner: Runner, metrics: Settings | None = None) -> None:
        self.state.validated_at = runner.iter
        self._owed.metrics = metrics
        self._stopping.note(metrics)

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        self._owed.ended = dict(
            after_train_iter=self._feed.plan.cursor.iteration > runner.iter,
            after_train_epoch=self.state.epochs_done > runner.epoch,
            after_val_epoch=True,
        )
        store_state(checkpoint, 'train', self.state.state_dict())


def _acts_before_iterations(hook: Hook) -> bool:
    """Whether a user's code runs in its ``before_train_iter``."""
    methods = hook.before_train_iter, hook._before_iter
    modules = (getattr(m, '__module__', '') for m in methods if not is_stock(m))
    return not all(module.startswith('mmext_omni.') for module in modules)
