"""Gathers a train loop's state for a checkpoint, and brings the run back to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.logging import HistoryBuffer
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from ..compat.optim import set_backward_passes
from ..compat.runner import awaits_resume
from ..loading.training import TrainingFeed
from ..settings import Settings
from .format import take_state
from .hook_states import Stateful
from .progress import resume_progress, stock_progress
from .schedule import ResumedSchedule


class RunState:
    """The run's progress, its feed, and any further parts.

    Args:
        runner: The Runner.
        schedule: Its learning rate.
        feed: That of its train loop.
        epoch_length: The iterations per epoch; ``None`` in the iteration loop.
        parts: By their key in the checkpoint. They are loaded last, in this order.
    """

    def __init__(
        self,
        runner: Runner,
        schedule: ResumedSchedule,
        feed: TrainingFeed,
        epoch_length: int | None,
        parts: Mapping[str, Stateful],
    ) -> None:
        self._runner = runner
        self._feed = feed
        self._epoch_length = epoch_length
        self._parts = parts
        self._schedule = schedule
        self.epochs_done = 0
        #: The value of ``runner.iter`` at the last validation.
        self.validated_at = 0

    def state_dict(self) -> dict[str, Any]:
        return dict(
            self._feed.state_dict(),
            epoch=self.epochs_done,
            epoch_length=self._epoch_length,
            max_iters=self._runner.max_iters,
            schedulers=self._schedule.followed,
            validated_at=self.validated_at,
            **{key: part.state_dict() for key, part in self._parts.items()},
        )

    def load_state_dict(self, state: Settings) -> None:
        self._feed.load_state_dict(state)
        self._set_progress(state)
        _forget_begun_rates(self._runner)
        if changes := '; '.join(self._feed.state.changes):
            self._runner.logger.info(f'Changed since the checkpoint: {changes}.')
        self._count_steps()
        must_replay = self._schedule.choose(state['max_iters'], state['schedulers'])
        for key, part in self._parts.items():
            part.load_state_dict(state.get(key))
        if must_replay:  # last, since it covers any turn that the schedulers are owed
            self._replay()

    def restore(self) -> bool:
        """Bring the run to where the resumed checkpoint was, and say if one was."""
        runner = self._runner
        if awaits_resume(runner):
            runner.logger.info(
                f'Nothing to resume in {runner.work_dir}: starting afresh.'
            )
        if (state := take_state(runner.message_hub, 'train')) is not None:
            self.load_state_dict(state)
        elif runner.iter != self._feed.plan.cursor.iteration:
            self._restore_stock()
        else:
            return False
        return True

    def _restore_stock(self) -> None:
        state = stock_progress(self._runner)
        self._feed.assume_stock_loop(state['iter'])
        self._set_progress(state)
        self._count_steps()
        self._parts['gradients'].load_state_dict(None)
        if self._schedule.choose(state['max_iters'], None):
            self._replay()
        self._runner.logger.info(
            'The checkpoint is from a stock loop. Main goes on from the place that its '
            'iteration implies, and other sources start from their beginning.'
        )

    def _set_progress(self, state: Settings) -> None:
        resume_progress(self._runner, state, self._epoch_length)
        self.epochs_done, self.validated_at = self._runner.epoch, state['validated_at']

    def _count_steps(self) -> None:
        """The Runner has told the optimizer the iterations, and not the steps."""
        if not isinstance(wrapper := self._runner.optim_wrapper, OptimWrapperDict):
            set_backward_passes(wrapper, self._feed.steps_trained)

    def _replay(self) -> None:
        self._schedule.replay(is_validated=self.validated_at == self._runner.iter)


def _forget_begun_rates(runner: Runner) -> None:
    """An iteration logs its LR as it begins, which one that was begun does again."""
    scalars = runner.message_hub.log_scalars
    for key, history in scalars.items():
        is_rate = key.startswith('train/') and key.endswith('lr')
        if is_rate and len(history.data[0]) == runner.iter + 1:
            scalars[key] = HistoryBuffer(*(column[:-1] for column in history.data))
