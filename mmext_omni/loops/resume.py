"""Puts a train loop's state into checkpoints, and takes it back on resume."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.runner import Runner

from ..compat.loops import set_progress
from ..compat.optim import accumulation
from ..compat.runner import found_nothing_to_resume
from ..errors import CheckpointError
from ..loading.cursor import Cursor, fingerprint
from ..state import store_state, take_state


class ResumeHook(Hook):
    """Registered by the Omni train loops themselves.

    It runs first, so it notes that an epoch or a validation is over before any other
    hook can save a checkpoint.

    Args:
        runner: Its schedulers must not have been built yet.
        cursor: The cursor of the loop's plan.
        epoch_length: The iterations per epoch; ``None`` in the iteration loop.
        strict: Refuse a source whose size or global batch has changed.
    """

    priority = 'HIGHEST'

    def __init__(
        self, runner: Runner, cursor: Cursor, epoch_length: int | None, strict: bool
    ) -> None:
        self._cursor = cursor
        self._epoch_length = epoch_length
        self._strict = strict
        self._schedulers = fingerprint(runner.param_schedulers)
        self._epochs_done = 0
        #: The value of ``runner.iter`` at the last validation.
        self.validated_at = 0
        self._early_stopping_in_validation: list[dict[str, Any]] | None = None

    def after_train_epoch(self, runner: Runner) -> None:
        if self._epoch_length is not None:
            self._epochs_done = runner.epoch + 1

    def after_val_epoch(
        self, runner: Runner, metrics: Mapping[str, Any] | None = None
    ) -> None:
        self.validated_at = runner.iter
        # `save_best` saves before early stopping has counted this result.
        self._early_stopping_in_validation = _save_early_stopping(runner, metrics or {})

    def after_val(self, runner: Runner) -> None:
        self._early_stopping_in_validation = None

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        state: dict[str, Any] = dict(
            self._cursor.save(),
            epoch=self._epochs_done,
            epoch_length=self._epoch_length,
            max_iters=runner.max_iters,
            schedulers=self._schedulers,
            validated_at=self.validated_at,
            early_stopping=self._early_stopping_in_validation
            or _save_early_stopping(runner, {}),
        )
        store_state(checkpoint, 'train', state)
        if state['iter'] < runner.max_iters:
            _warn_inside_window(runner, state['steps'], 'This checkpoint is')

    def restore(self, runner: Runner, planned_iteration: int) -> None:
        """Bring the loop and its plan to where the resumed checkpoint was, if any."""
        if found_nothing_to_resume(runner):
            check_nothing_to_resume(runner.work_dir)
            runner.logger.info(
                f'Nothing to resume in {runner.work_dir}: starting afresh.'
            )
        state = take_state(runner.message_hub, 'train')
        if state is not None:
            self._restore_ours(runner, state)
        elif runner.iter != planned_iteration:
            self._restore_stock(runner)

    def _restore_ours(self, runner: Runner, state: Mapping[str, Any]) -> None:
        changes = self._cursor.restore(state, self._strict)
        self._set_progress(runner, state['epoch'], state['iter'], state['epoch_length'])
        if changes:
            runner.logger.info(f'Changed since the checkpoint: {"; ".join(changes)}.')
        self.validated_at = state['validated_at']
        _warn_inside_window(runner, state['steps'], 'The resumed checkpoint was')
        self._warn_of_schedulers(runner, state['max_iters'], state['schedulers'])
        _restore_early_stopping(runner, state['early_stopping'])

    def _restore_stock(self, runner: Runner) -> None:
        info = runner.message_hub.get_info
        max_iters, max_epochs = (
            info('max_iters', runner.max_iters),
            info('max_epochs', 1),
        )
        # The stock iteration loop says that it has one epoch.
        epoch_length = (
            max_iters // max_epochs if max_epochs > 1 or runner.epoch else None
        )
        self._cursor.restore_stock(runner.iter)
        self._set_progress(runner, runner.epoch, runner.iter, epoch_length)
        if info('loop_stage') == 'val':
            self.validated_at = runner.iter
        self._warn_of_schedulers(runner, max_iters, self._schedulers)
        runner.logger.info(
            'The checkpoint is from a stock loop. Main goes on from the place that its '
            'iteration implies, and other sources start from their beginning.'
        )

    def _set_progress(
        self, runner: Runner, epoch: int, iteration: int, saved_length: int | None
    ) -> None:
        if self._epoch_length is None:
            epoch = 0
        elif saved_length is None:
            epoch = iteration // self._epoch_length
        elif saved_length != self._epoch_length:
            raise CheckpointError(
                f'cannot resume: an epoch had {saved_length} iterations, and now has '
                f'{self._epoch_length}. Set epoch_length={saved_length} in train_cfg '
                'to keep it.'
            )
        self._epochs_done = epoch
        set_progress(runner.train_loop, epoch, iteration)

    def _warn_of_schedulers(
        self, runner: Runner, max_iters: int, schedulers: str
    ) -> None:
        changes = []
        if max_iters != runner.max_iters:
            changes.append(
                f'the run went from {max_iters} to {runner.max_iters} iterations'
            )
        if schedulers != self._schedulers:
            changes.append(
                f'param_scheduler went from {schedulers} to {self._schedulers}'
            )
        if changes and runner.param_schedulers:
            runner.logger.warning(
                f'Since the checkpoint, {" and ".join(changes)}. Training goes on with '
                "the checkpoint's schedulers. To follow the config's, use load_from "
                'without resume.'
            )


def check_nothing_to_resume(work_dir: str) -> None:
    """Refuse to start from zero beside checkpoints that have lost their pointer."""
    saved = sorted(
        path.name
        for path in Path(work_dir).glob('*.pth')
        if re.fullmatch(r'(epoch|iter)_\d+', path.stem)
    )
    if saved:
        raise CheckpointError(
            f'{work_dir} holds checkpoints, such as {saved[-1]}, but no '
            'last_checkpoint to say which is the latest. Name one with --resume FILE, '
            'or start afresh without --resume.'
        )


def _warn_inside_window(runner: Runner, steps: int, subject: str) -> None:
    window = accumulation(runner.optim_wrapper)
    if steps % window:
        runner.logger.warning(
            f'{subject} saved inside an accumulation window, after {steps % window} of '
            f'its {window} steps. Their gradients are not in it, so a resume from it '
            'cannot be exact.'
        )


def _early_stoppers(runner: Runner) -> list[EarlyStoppingHook]:
    return [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]


def _save_early_stopping(
    runner: Runner, uncounted: Mapping[str, Any]
) -> list[dict[str, Any]]:
    return [
        dict(
            monitor=hook.monitor,
            wait_count=hook.wait_count,
            best_score=float(hook.best_score),
            uncounted=float(uncounted[hook.monitor])
            if hook.monitor in uncounted
            else None,
        )
        for hook in _early_stoppers(runner)
    ]


def _restore_early_stopping(runner: Runner, states: list[dict[str, Any]]) -> None:
    for hook, state in zip(_early_stoppers(runner), states):
        if state['monitor'] == hook.monitor:
            hook.wait_count, hook.best_score = state['wait_count'], state['best_score']
            if state['uncounted'] is not None:
                hook.after_val_epoch(runner, {hook.monitor: state['uncounted']})
