"""Saves a train loop's state in each checkpoint, and restores it on a resume."""

from __future__ import annotations

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from ..compat.ancestry import is_stock
from ..compat.optim import is_about_lost_gradients, set_backward_passes
from ..compat.runner import awaits_resume, is_training
from ..extension import RunnerHook, when_training_ends
from ..loading.train_loader import TrainLoader
from ..state.format import Stateful, store_state, take_state
from ..toolboxes.common.models import InputSizes
from ..toolboxes.common.pipelines import caches_samples, transforms_of
from ..utils.patching import intercepting
from ..utils.settings import Settings, type_name
from .checkpoint_hook import OmniCheckpointHook
from .gradients import AccumulatedGradients
from .hook_states import EarlyStoppingState
from .lr_schedule import ResumedSchedule
from .pending_calls import PendingHookCalls
from .progress import resume_progress, stock_progress
from .rank_states import RankStates


class ResumeHook(RunnerHook):
    """Holds the state that an exact resume needs, besides what the Runner saves.

    It runs first, so it notes that an epoch or a validation is over before any other
    hook can save a checkpoint. It does nothing until the train loop calls ``start``.

    Attributes:
        validated_at: The value of ``runner.iter`` at the last validation.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.validated_at = self._epochs_done = 0
        self._is_started = self._has_just_resumed = False

    def before_run(self, runner: Runner) -> None:
        if is_training(runner):  # the gradients are not lost, whatever mmengine says
            runner.logger.addFilter(_is_not_about_lost_gradients)
            when_training_ends(
                runner,
                partial(runner.logger.removeFilter, _is_not_about_lost_gradients),
            )

    def start(
        self, loader: TrainLoader, schedule: ResumedSchedule, norms: Stateful
    ) -> None:
        """Restore a resumed run, and save its state from now on. Call on every rank.

        Args:
            loader: The train loop's loader.
            schedule: Chooses the learning rate of a resumed run.
            norms: Records which source each BatchNorm layer follows.
        """
        runner, loop = self.runner, self.runner.train_loop
        self._loader = loader
        self._schedule = schedule
        self._is_started = True
        self._epoch_length = len(loop.dataloader) if loop.by_epoch else None
        self._ranks = RankStates(runner, loader)
        self._pending = PendingHookCalls(runner)
        self._stopping = EarlyStoppingState(runner)
        self._gradients = AccumulatedGradients(runner)
        # To store more, add a part. They are loaded in this order, and one that an
        # older checkpoint lacks is given `None`.
        self._parts: dict[str, Stateful] = dict(
            ranks=self._ranks,
            owed=self._pending,
            early_stopping=self._stopping,
            input_sizes=InputSizes(runner),
            gradients=self._gradients,
            norm_owners=norms,
        )
        loader.may_save_mid_iteration = lambda: any(
            map(_may_save_mid_iteration, runner.hooks)
        )
        self._has_just_resumed = self._restore()
        loop.cleanup.enter_context(self._pending.tracking())
        loop.cleanup.enter_context(intercepting(runner, 'save_checkpoint', self._save))

    def restore_hooks(self) -> None:
        """Give hooks their states. Call it after their ``before_train``."""
        self._ranks.hooks.restore()

    def _save(self, save: Callable[..., None], *args: object, **kwargs: object) -> None:
        """Collect the other ranks' state, and then call ``save``.

        Only rank 0 reaches the hooks of a save.
        """
        signature = inspect.signature(Runner.save_checkpoint)
        options = signature.bind(self.runner, *args, **kwargs).arguments
        with ExitStack() as stack:
            if options.get('save_optimizer', True):
                stack.enter_context(self._gradients.collecting())
            stack.enter_context(self._ranks.collecting())
            save(*args, **kwargs)

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        if not self._is_started:
            return
        ended = dict(
            after_train_iter=self._loader.plan.cursor.iteration > runner.iter,
            after_train_epoch=self._epochs_done > runner.epoch,
            after_val_epoch=True,
        )
        self._pending.ended = [stage for stage, is_over in ended.items() if is_over]
        state = dict(  # which refuses a key that is given twice
            **self._loader.state_dict(),
            epoch=self._epochs_done,
            epoch_length=self._epoch_length,
            max_iters=runner.max_iters,
            schedulers=self._schedule.followed,
            validated_at=self.validated_at,
            **{key: part.state_dict() for key, part in self._parts.items()},
        )
        store_state(checkpoint, 'train', state)

    def _restore(self) -> bool:
        """Restore the run from its checkpoint, and return whether there was one."""
        runner = self.runner
        if awaits_resume(runner):
            runner.logger.info(
                f'Nothing to resume in {runner.work_dir}: starting afresh.'
            )
        if (state := take_state(runner.message_hub, 'train')) is not None:
            self._restore_omni_run(state)
        elif runner.iter != self._loader.plan.cursor.iteration:
            self._restore_stock_run()
        else:
            return False
        return True

    def _restore_omni_run(self, state: Settings) -> None:
        self._loader.load_state_dict(state)
        self._restore_progress(state)
        _forget_unfinished_rates(self.runner)
        if changes := '; '.join(self._loader.state.changes):
            self.runner.logger.info(f'Changed since the checkpoint: {changes}.')
        must_replay = self._schedule.choose(state['max_iters'], state['schedulers'])
        for key, part in self._parts.items():
            part.load_state_dict(state.get(key))
        if must_replay:  # last, since it covers any call that the schedulers are owed
            self._schedule.replay(is_validated=self.validated_at == self.runner.iter)

    def _restore_stock_run(self) -> None:
        state = stock_progress(self.runner)
        self._loader.assume_stock_loop(state['iter'])
        self._restore_progress(state)
        self._gradients.load_state_dict(None)
        if self._schedule.choose(state['max_iters'], None):
            self._schedule.replay(is_validated=self.validated_at == self.runner.iter)
        self.runner.logger.info(
            'The checkpoint is from a stock loop. Main goes on from the place that its '
            'iteration implies, and other sources start from their beginning.'
        )

    def _restore_progress(self, state: Settings) -> None:
        resume_progress(self.runner, state, self._epoch_length)
        self._epochs_done, self.validated_at = self.runner.epoch, state['validated_at']
        # The Runner has told the optimizer the iterations, and not the steps.
        wrapper = self.runner.optim_wrapper
        if not isinstance(wrapper, OptimWrapperDict):
            set_backward_passes(wrapper, self._loader.steps_trained)

    def before_train_iter(
        self, runner: Runner, *args: object, **kwargs: object
    ) -> None:
        self._stopping.note(None)
        if self._has_just_resumed:  # only now, since hooks may have switched pipelines
            self._has_just_resumed = False
            self._warn_of_caches(runner)

    def _warn_of_caches(self, runner: Runner) -> None:
        """Warn of transforms that cache samples, which makes a resume inexact."""
        sources_by_transform: dict[str, list[str]] = defaultdict(list)
        for source in self._loader.plan.sources.values():
            caches = filter(caches_samples, transforms_of(source.dataset))
            for kind in dict.fromkeys(map(type_name, caches)):
                sources_by_transform[kind].append(repr(source.name))
        if sources_by_transform:
            listed = ' and '.join(
                f'{kind} (of {", ".join(sources)})'
                for kind, sources in sources_by_transform.items()
            )
            runner.logger.warning(
                'This resume is not exact, since no checkpoint holds the earlier '
                f'samples that are kept by {listed}. The rows and the schedule go on '
                'as they would have.'
            )

    def after_train_epoch(self, runner: Runner) -> None:
        if self._epoch_length is not None:
            self._epochs_done = runner.epoch + 1

    def before_val(self, runner: Runner) -> None:
        if self._is_started:
            self._pending.metrics = None

    def after_val_epoch(self, runner: Runner, metrics: Settings | None = None) -> None:
        if self._is_started:
            self.validated_at, self._pending.metrics = runner.iter, metrics
            self._stopping.note(metrics)


def _is_not_about_lost_gradients(record: logging.LogRecord) -> bool:
    return not is_about_lost_gradients(record)


def _may_save_mid_iteration(hook: Hook) -> bool:
    """Return whether ``hook`` might save a checkpoint in the middle of an iteration.

    ``OmniCheckpointHook`` does if loading hangs, and a user's ``before_train_iter``
    may.
    """
    if isinstance(hook, OmniCheckpointHook):
        return True
    methods = hook.before_train_iter, hook._before_iter
    modules = (
        getattr(method, '__module__', '') for method in methods if not is_stock(method)
    )
    return not all(module.startswith('mmext_omni.') for module in modules)


def _forget_unfinished_rates(runner: Runner) -> None:
    """Drop the LR logged by an unfinished iteration. The resumed run logs it again."""
    scalars = runner.message_hub.log_scalars
    for key, history in scalars.items():
        is_rate = key.startswith('train/') and key.endswith('lr')
        if is_rate and len(history.data[0]) == runner.iter + 1:
            scalars[key] = HistoryBuffer(*(column[:-1] for column in history.data))
