"""Watches a stock validation loop's waits for data, which has no feed to do it."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

from mmengine.hooks import Hook
from mmengine.runner import Runner, ValLoop

from ..evaluation.sets import SetsLoop
from ..loading.waits import waiting_for


class StockWaitsHook(Hook):
    """Registered by the Omni train loops. They close ``wait`` after each validation."""

    priority = 'LOWEST'

    def __init__(self) -> None:
        self.wait = ExitStack()

    def join(self, runner: Runner) -> None:
        """Take part in the run, if it has such a loop."""
        loop = runner.val_loop
        is_stock = isinstance(loop, ValLoop) and not isinstance(loop, SetsLoop)
        if is_stock and self not in runner.hooks:
            runner.register_hook(self)

    def before_val_epoch(self, runner: Runner) -> None:
        self._expect(runner, 0)

    def before_val_iter(self, runner: Runner, *args: object, **kw: object) -> None:
        self.wait.close()

    def after_val_iter(self, runner: Runner, batch_idx: int, **kw: object) -> None:
        self._expect(runner, batch_idx + 1)

    def after_val(self, runner: Runner) -> None:
        self.wait.close()

    def _expect(self, runner: Runner, batch: int) -> None:
        if batch < len(runner.val_dataloader):  # metrics may take as long as they need
            subject = partial('batch {} of val_dataloader'.format, batch)
            self.wait.enter_context(waiting_for(subject))
