"""Puts a train loop's state into checkpoints."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..checkpointing.early_stopping import EarlyStoppingState
from ..checkpointing.format import store_state
from ..checkpointing.gradients import AccumulatedGradients
from ..checkpointing.hook_states import Stateful
from ..checkpointing.rank_states import RankStates
from ..checkpointing.run import RunState
from ..checkpointing.schedule import ResumedSchedule
from ..compat.ancestry import is_stock
from ..compat.optim import is_about_lost_gradients
from ..loading.training import TrainingFeed
from ..settings import Settings, type_name
from ..toolboxes.common.models import InputSizes
from ..toolboxes.common.pipelines import remembers, transforms_of
from .checkpoint import OmniCheckpointHook
from .schedule import ScheduleHook
from .turn import OwedTurns
from .work_dir import WorkDirHook


class ResumeHook(Hook):
    """Registered by the Omni train loops themselves.

    It runs first, so it notes that an epoch or a validation is over before any other
    hook can save a checkpoint.

    Args:
        runner, feed, epoch_length: As for ``RunState``.
        schedule: The loop's ``resume_schedule``.
        norms: Which source each BatchNorm layer follows.
    """

    priority = 'HIGHEST'

    def __init__(
        self,
        runner: Runner,
        feed: TrainingFeed,
        epoch_length: int | None,
        schedule: str | None,
        norms: Stateful,
    ) -> None:
        self._has_epochs = epoch_length is not None
        self._owed = OwedTurns(runner)
        self._stopping = EarlyStoppingState(runner)
        self.ranks = RankStates(runner, feed)
        self.gradients = AccumulatedGradients(runner)
        runner.logger.addFilter(lambda record: not is_about_lost_gradients(record))
        parts: dict[str, Stateful] = dict(
            ranks=self.ranks,
            owed=self._owed,
            early_stopping=self._stopping,
            input_sizes=InputSizes(runner),
            gradients=self.gradients,
            norm_owners=norms,
        )
        resumed = ResumedSchedule(runner, schedule)
        runner.register_hook(ScheduleHook(resumed))
        self.state = RunState(runner, resumed, feed, epoch_length, parts)
        WorkDirHook.of(runner)
        self._just_resumed = False
        self._feed = feed
        feed.may_save_in_hand = lambda: any(map(_may_save_in_hand, runner.hooks))

    def join(self, runner: Runner) -> None:
        """Take part in ``runner``'s run, and restore it if it was resumed."""
        if self not in runner.hooks:
            runner.register_hook(self)
            self._owed.watch()
        self._just_resumed = self.state.restore()

    def before_train_iter(self, runner: Runner, *args: object, **kw: object) -> None:
        self._stopping.note(None)
        if self._just_resumed:  # only now, since hooks may have switched pipelines
            self._just_resumed = False
            self._warn_of_caches(runner)

    def _warn_of_caches(self, runner: Runner) -> None:
        names: dict[str, dict[str, None]] = {}
        for source in self._feed.plan.sources.values():
            for transform in filter(remembers, transforms_of(source.dataset)):
                names.setdefault(type_name(transform), {})[repr(source.name)] = None
        if names:
            listed = ' and '.join(f'{k} (of {", ".join(v)})' for k, v in names.items())
            runner.logger.warning(
                'This resume is not exact, since no checkpoint holds the earlier '
                f'samples that are kept by {listed}. The rows and the schedule go on '
                'as they would have.'
            )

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


def _may_save_in_hand(hook: Hook) -> bool:
    """Ours does when loading is stuck, and a user's in its ``before_train_iter``."""
    if isinstance(hook, OmniCheckpointHook):
        return True
    methods = hook.before_train_iter, hook._before_iter
    modules = (getattr(m, '__module__', '') for m in methods if not is_stock(m))
    return not all(module.startswith('mmext_omni.') for module in modules)
