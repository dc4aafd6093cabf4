"""Records every evaluation of a run."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.evaluator import Evaluator
from mmengine.runner import Runner

from ..extension import OmniEvalLoop, RunnerHook
from ..state.format import store_state, take_state
from ..utils.settings import Settings
from .checks import check_validation
from .class_scores import ClassScores, noting_class_scores
from .history import HISTORY_FILE, VALIDATION, History, KeyClaims


def eval_history(runner: Runner) -> list[dict[str, Any]]:
    """Return a ``dict(epoch, iter, metrics)`` for each evaluation, oldest first.

    ``epoch`` and ``iter`` count the epochs and iterations completed. Test results are
    under ``test/``. If a metric has a score for each class, ``classes`` holds those.

    Args:
        runner: A Runner with an Omni loop or an ``OmniEvalHook``. Others keep none.
    """
    hook = EvalHistoryHook.find(runner)
    return copy.deepcopy(hook.history.records) if hook else []


class EvalHistoryHook(RunnerHook):
    """Records each evaluation, before any other hook can save a checkpoint.

    Attributes:
        history: The records.
        claims: Which loop or hook reports each key.
        class_scores: Those of the evaluation that is under way.
        checks_validation: Whether to run ``check_validation`` before training.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.history = History()
        self.claims = KeyClaims()
        self.class_scores: ClassScores = {}
        self.checks_validation = False
        self._training = False
        self._watching = ExitStack()
        self._loaded_progress = 0, 0

    def add(
        self, runner: Runner, epoch: int, iteration: int, metrics: Settings
    ) -> None:
        """Record one evaluation."""
        self.history.add(epoch, iteration, metrics, self.class_scores)
        self.class_scores = {}
        # A lone validation or test must not touch the file of the run that it scores.
        folder = runner.work_dir if self._training else runner.log_dir
        self.history.write(Path(folder, HISTORY_FILE))

    def before_train(self, runner: Runner) -> None:
        if self._training:
            return
        self._training = True
        if state := take_state(runner.message_hub, 'evaluation'):
            self.history.load_state_dict(state)
        path = Path(runner.work_dir, HISTORY_FILE)
        self.history.take_over(path, runner.iter, runner.timestamp, state is not None)
        if self.checks_validation:
            reported = {
                key for record in self.history.records for key in record['metrics']
            }
            check_validation(runner, reported)

    def before_val_epoch(self, runner: Runner) -> None:
        self._watch(runner.val_loop)

    def before_test_epoch(self, runner: Runner) -> None:
        self._watch(runner.test_loop)

    def _watch(self, loop: object) -> None:
        """Take the class scores of a stock loop. Ours hand theirs over."""
        evaluator = getattr(loop, 'evaluator', None)
        if isinstance(evaluator, Evaluator) and not isinstance(loop, OmniEvalLoop):
            self._watching.enter_context(
                noting_class_scores(evaluator, self.class_scores)
            )

    def after_val_epoch(self, runner: Runner, metrics: Settings | None = None) -> None:
        self._watching.close()
        self.claims.claim(VALIDATION, metrics or ())
        self.add(runner, *self._progress(runner), metrics or {})

    def after_test_epoch(self, runner: Runner, metrics: Settings | None = None) -> None:
        self._watching.close()
        named = {f'test/{key}': value for key, value in (metrics or {}).items()}
        self.class_scores = {f'test/{k}': v for k, v in self.class_scores.items()}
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
