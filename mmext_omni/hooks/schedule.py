"""Lets a resume choose its learning rate."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..checkpointing.schedule import ResumedSchedule
from ..compat.optim import has_built_optimizer
from ..compat.runner import awaits_resume
from .config import ConfigHook


class ScheduleHook(Hook):
    """Shows a ``ResumedSchedule`` what the Runner has before it loads, and loads."""

    def __init__(self, schedule: ResumedSchedule) -> None:
        self._schedule = schedule

    def before_run(self, runner: Runner) -> None:
        if has_built_optimizer(runner) and runner.iter == 0:
            self._schedule.note_start()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._schedule.note_checkpoint(checkpoint, ConfigHook.of(runner).changes)
        if awaits_resume(runner):
            self._schedule.fit_optimizer(checkpoint)
