"""The state of mmengine's ``EarlyStoppingHook``, which has no ``state_dict``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import Runner

from ..settings import Settings


class EarlyStoppingState:
    """Each hook's count before the latest validation, and that one's result.

    ``save_best`` saves before the hooks have counted a result. Counting it on resume
    also ends a run that it had ended.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._noted: list[dict[str, Any]] | None = None

    def note(self, metrics: Settings | None) -> None:
        """Call before the hooks see ``metrics``; with ``None`` as training goes on."""
        self._noted = None if metrics is None else self._counts(metrics)

    def state_dict(self) -> list[dict[str, Any]]:
        return self._noted or self._counts({})

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        self._noted = list(states)
        for hook, state in zip(self._hooks(), states):
            if state['monitor'] == hook.monitor:
                hook.wait_count = state['wait_count']
                if state['best_score'] is not None:  # or its measure has changed
                    hook.best_score = state['best_score']
                if (result := state['uncounted']) is not None:
                    hook.after_val_epoch(self._runner, {hook.monitor: result})

    def _hooks(self) -> list[EarlyStoppingHook]:
        return [h for h in self._runner.hooks if isinstance(h, EarlyStoppingHook)]

    def _counts(self, metrics: Settings) -> list[dict[str, Any]]:
        return [
            dict(
                monitor=(key := hook.monitor),
                wait_count=hook.wait_count,
                best_score=float(hook.best_score),
                uncounted=float(metrics[key]) if key in metrics else None,
            )
            for hook in self._hooks()
        ]
