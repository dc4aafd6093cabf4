"""Checks, before training, the validation that will steer it."""

from __future__ import annotations

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..errors import blame
from ..evaluation.monitors import check_monitors
from ..evaluation.observed import validation_datasets
from ..evaluation.presence import check_images_are_there
from ..evaluation.sets import title_of
from ..ranks import failing_together
from .history import EvalHistoryHook
from .single import single_hook


class MonitorCheckHook(Hook):
    """Registered by the Omni loops, once for a Runner."""

    priority = 'HIGHEST'

    @classmethod
    def join(cls, runner: Runner) -> None:
        """Register one, unless ``runner`` has one."""
        single_hook(runner, cls)

    def before_train(self, runner: Runner) -> None:
        with failing_together():
            for name, dataset in validation_datasets(runner).items():
                with blame(title_of(name)):
                    check_images_are_there(dataset)
        records = EvalHistoryHook.of(runner).history.records
        check_monitors(runner, {key for one in records for key in one['metrics']})
