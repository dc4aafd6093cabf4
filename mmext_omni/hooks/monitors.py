"""Checks, before training, the keys that will steer it."""

from __future__ import annotations

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..evaluation.monitors import check_monitors
from .single import single_hook


class MonitorCheckHook(Hook):
    """Registered by the Omni loops, once for a Runner."""

    priority = 'HIGHEST'

    @classmethod
    def join(cls, runner: Runner) -> None:
        """Register one, unless ``runner`` has one."""
        single_hook(runner, cls)

    def before_train(self, runner: Runner) -> None:
        check_monitors(runner)
