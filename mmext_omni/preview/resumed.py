"""Starts a dry run from a checkpoint, by the steps that a real resume takes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..checkpointing.config_changes import (
    changes_between,
    config_as_json,
    stored_config,
)
from ..checkpointing.lr_schedule import ResumedSchedule
from ..checkpointing.pending_calls import PendingHookCalls
from ..checkpointing.progress import resume_progress, stock_progress
from ..compat.loops import set_progress
from ..compat.optim import optimizers_of, schedulers_of
from ..state.format import take_state
from ..state.shards import read_checkpoint
from ..utils.errors import CheckpointError, ConfigError
from ..utils.settings import Settings
from .optimizer import merge_equal_groups
from .pretending import take_stored_groups, treats_groups_alike
from .schedule import Schedule


class DryResume(Hook):
    """Resumes a dry run from a checkpoint.

    Register this hook before the Runner builds its schedulers.

    Args:
        runner: The dry run's Runner.
        path: The checkpoint's path.
        cfg: The config that would resume from the checkpoint.
        merges_for: The recorded parameter, if equal groups may be merged. ``None``
            keeps every group.
    """

    def __init__(
        self, runner: Runner, path: str, cfg: Config, merges_for: str | None
    ) -> None:
        choice = cfg.train_cfg.get('resume_schedule')
        self._config = config_as_json(cfg)
        self._schedule = ResumedSchedule(runner, choice)
        self._merges_for = merges_for
        self._stored = read_checkpoint(path, logger='silent')
        if 'message_hub' not in self._stored:
            raise ConfigError(f'{path} holds no run to resume. Name a checkpoint.')
        self._start = 0
        self._schedule_origin = 'checkpoint'

    def before_run(self, runner: Runner) -> None:
        loop, stored, schedule = runner.train_loop, self._stored, self._schedule
        schedule.note_start()
        before = stored_config(stored)
        changes = changes_between(before, self._config) if before else None
        schedule.note_checkpoint(stored, changes)
        runner.message_hub.load_state_dict(stored['message_hub'])
        set_progress(loop, stored['meta']['epoch'], stored['meta']['iter'])
        state = take_state(runner.message_hub, 'train') or stock_progress(runner)
        self._resume_progress(runner, state)
        if schedule.choose(state['max_iters'], state['schedulers']):
            self._schedule_origin = 'config'
            schedule.replay(is_validated=state['validated_at'] == runner.iter)
            return
        self._take_stored_schedule(runner)
        if 'owed' in state:
            PendingHookCalls(runner).load_state_dict(state['owed'])

    def _resume_progress(self, runner: Runner, state: Settings) -> None:
        loop = runner.train_loop
        epoch_length = len(loop.dataloader) if loop.by_epoch else None
        try:
            resume_progress(runner, state, epoch_length or None)
        except CheckpointError as error:
            raise ConfigError(
                f'{error} Or check --dataset-size and --ngpus.'
            ) from error
        if runner.iter >= runner.max_iters:
            raise ConfigError(
                f'the checkpoint is at iteration {runner.iter:,}, so nothing of the '
                f'{runner.max_iters:,} is left. Raise max_epochs or max_iters.'
            )
        self._start = runner.iter
        loop.validated_at = state['validated_at']

    def _take_stored_schedule(self, runner: Runner) -> None:
        states: Any = self._stored.get('param_schedulers') or []
        schedulers = schedulers_of(runner)
        for name, wrapper in optimizers_of(runner.optim_wrapper).items():
            stored = self._stored['optimizer']
            take_stored_groups(wrapper, stored[name] if name else stored)
            wrapper_schedulers = [s for s in schedulers if s.optimizer is wrapper]
            wrapper_states = states[name] if name and states else states
            for scheduler, state in zip(wrapper_schedulers, wrapper_states):
                scheduler.load_state_dict(state)
            if self._merges_for is None:
                continue
            if all(map(treats_groups_alike, wrapper_schedulers)):
                merge_equal_groups(wrapper, self._merges_for, wrapper_schedulers)

    def with_logged_history(self, rest: Schedule, runner: Runner) -> Schedule:
        """Extend the schedule ``rest`` back to iteration 0, from the checkpoint's log.

        A run logs only the first group's lr, so all else is NaN.
        """
        start, notes = self._start, list(rest.notes)
        notes.append(
            f"From iteration {start:,}, the schedule is the {self._schedule_origin}'s."
        )
        unknown = np.full(start, np.nan)
        curves = {
            key: np.append(unknown, values) for key, values in rest.curves.items()
        }
        logged = self._logged_lr(runner) if rest.parameter == 'lr' else []
        known = logged[:start]
        next(iter(curves.values()))[start - len(known) : start] = known
        if len(known) < start or len(curves) > 1:
            notes.append(
                "Before that, it shows only what the run logged: the first group's"
                f' lr, for {len(self._logged_lr(runner)[:start]):,} iterations.'
            )
        extra = len(logged) - start
        if extra > 1:
            notes.append(
                f'The run logged {extra} iterations twice, which shifts those.'
            )
        return replace(rest, curves=curves, notes=notes, resumed_at=start)

    def _logged_lr(self, runner: Runner) -> Any:
        name = next(iter(optimizers_of(runner.optim_wrapper)))
        scalars = self._stored['message_hub'].get('log_scalars', {})
        history = scalars.get(f'train/{name}.lr' if name else 'train/lr')
        return [] if history is None else history.data[0]
