"""Lets a checkpoint be written between two hooks, and still resume exactly.

One that is written after an iteration, but before the schedulers or the EMA have
followed it, says so. They take that turn on resume.
"""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..compat.loops import set_progress
from ..evaluation.outputs import scalars_of
from ..settings import Settings, type_name
from ..toolboxes.common.models import follows_training


class TurnHook(Hook):
    """Stands right behind ``hook``, and so knows which stages it has yet to close."""

    def __init__(self, hook: Hook) -> None:
        self.hook, self.priority = hook, hook.priority
        self.open: set[str] = set()

    def _before_epoch(self, runner: Runner, mode: str = 'train') -> None:
        self.open.add(f'after_{mode}_epoch')

    def _after_epoch(self, runner: Runner, mode: str = 'train') -> None:
        self.open.discard(f'after_{mode}_epoch')

    def before_train_iter(self, runner: Runner, *args: object, **kw: object) -> None:
        self.open.add('after_train_iter')

    def after_train_iter(self, runner: Runner, *args: object, **kw: object) -> None:
        self.open.discard('after_train_iter')


class OwedTurns:
    """The stages that have ended for the run, and not yet for a watched hook."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._turns: list[TurnHook] = []
        #: For each stage, whether a resumed run would go on after it.
        self.ended: dict[str, bool] = {}
        #: Those of the validation under way, once it has any.
        self.metrics: Settings | None = None

    def watch(self) -> None:
        """Stand a ``TurnHook`` behind each hook that follows training."""
        hooks = self._runner.hooks
        self._turns = [TurnHook(hook) for hook in hooks if follows_training(hook)]
        for turn in self._turns:
            hooks.insert(hooks.index(turn.hook) + 1, turn)

    def state_dict(self) -> dict[str, Any]:
        ended = [stage for stage, is_over in self.ended.items() if is_over]
        stages = {
            type_name(turn.hook): owed
            for turn in self._turns
            if (owed := [stage for stage in ended if stage in turn.open])
        }
        metrics = scalars_of(self.metrics) if stages and self.metrics else None
        return dict(stages=stages, metrics=metrics)

    def load_state_dict(self, state: Settings) -> None:
        runner, loop = self._runner, self._runner.train_loop
        epoch, iteration = runner.epoch, runner.iter
        for hook in (turn.hook for turn in self._turns):
            stages = state['stages'].get(type_name(hook), ())
            if 'after_val_epoch' in stages:
                hook.after_val_epoch(runner, state['metrics'])
            if 'after_train_iter' in stages:
                set_progress(loop, epoch, iteration - 1)
                hook.after_train_iter(runner, loop.iter - epoch * len(loop.dataloader))
            if 'after_train_epoch' in stages:
                set_progress(loop, epoch - 1, iteration)
                hook.after_train_epoch(runner)
            set_progress(loop, epoch, iteration)
