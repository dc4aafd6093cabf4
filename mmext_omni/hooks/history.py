"""Records every evaluation of a run."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..checkpointing.format import store_state, take_state
from ..evaluation.claims import VALIDATION, KeyClaims
from ..evaluation.history import FILE_NAME, History
from ..settings import Settings
from .single import single_hook


def eval_history(runner: Runner) -> list[dict[str, Any]]:
    """A ``dict(epoch, iter, metrics)`` for each evaluation so far, oldest first.

    ``epoch`` and ``iter`` count those completed. Test results are under ``test/``.

    Args:
        runner: One with an Omni loop or an ``OmniEvalHook``. Any other has none.
    """
    hooks = (hook for hook in runner.hooks if isinstance(hook, EvalHistoryHook))
    return [copy.deepcopy(record) for hook in hooks for record in hook.history.records]


class EvalHistoryHook(Hook):
    """Registered by the Omni loops and by ``OmniEvalHook``, once for a Runner."""

    # Before any hook can save a checkpoint that should hold the new record.
    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.history = History()
        self.claims = KeyClaims()
        self._training = False
        self._loaded_progress = 0, 0

    @classmethod
    def of(cls, runner: Runner) -> EvalHistoryHook:
        """The history of ``runner``, which gets one if it has none."""
        return single_hook(runner, cls)

    def add(
        self, runner: Runner, epoch: int, iteration: int, metrics: Settings
    ) -> None:
        """Record one evaluation."""
        self.history.add(epoch, iteration, metrics)
        # A lone validation or test must not touch the file of the run that it scores.
        folder = runner.work_dir if self._training else runner.log_dir
        self.history.write(Path(folder, FILE_NAME))

    def before_train(self, runner: Runner) -> None:
        if self._training:
            return
        self._training = True
        if state := take_state(runner.message_hub, 'evaluation'):
            self.history.load_state_dict(state)
        path = Path(runner.work_dir, FILE_NAME)
        self.history.take_over(path, runner.iter, runner.timestamp, state is not None)

    def after_val_epoch(self, runner: Runner, metrics: Settings | None = None) -> None:
        self.claims.claim(VALIDATION, metrics or ())
        self.add(runner, *self._progress(runner), metrics or {})

    def after_test_epoch(self, runner: Runner, metrics: Settings | None = None) -> None:
        named = {f'test/{key}': value for key, value in (metrics or {}).items()}
        self.add(runner, *self._progress(runner), named)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        meta = checkpoint.get('meta', {})
        self._loaded_progress = meta.get('epoch', 0), meta.get('iter', 0)

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        store_state(checkpoint, 'evaluation', self.history.state_dict())

    def _progress(self, runner: Runner) -> tuple[int, int]:
        return (runner.epoch, runner.iter) if self._training else self._loaded_progress
