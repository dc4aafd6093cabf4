"""Gathers a train loop's state for a checkpoint, and brings the run back to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from mmengine.runner import Runner

from ..compat.loops import set_progress
from ..compat.optim import accumulation
from ..compat.runner import found_nothing_to_resume
from ..errors import CheckpointError
from ..loading.training import TrainingFeed
from ..settings import Settings
from .folders import Folders
from .format import take_state
from .schedule import ResumedSchedule


class Stateful(Protocol):
    """A part of the run that saves itself, as plain values."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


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
        state = dict(
            self._feed.state_dict(),
            epoch=self.epochs_done,
            epoch_length=self._epoch_length,
            max_iters=self._runner.max_iters,
            schedulers=self._schedule.followed,
            validated_at=self.validated_at,
            **{key: part.state_dict() for key, part in self._parts.items()},
        )
        if state['iter'] < self._runner.max_iters:
            self._warn_inside_window('This checkpoint is')
        return state

    def load_state_dict(self, state: Settings) -> None:
        self._feed.load_state_dict(state)
        self._set_progress(state['epoch'], state['iter'], state['epoch_length'])
        if changes := '; '.join(self._feed.state.changes):
            self._runner.logger.info(f'Changed since the checkpoint: {changes}.')
        self.validated_at = state['validated_at']
        self._warn_inside_window('The resumed checkpoint was')
        must_replay = self._schedule.choose(state['max_iters'], state['schedulers'])
        for key, part in self._parts.items():
            part.load_state_dict(state[key])
        if must_replay:  # last, since it covers any turn that the schedulers are owed
            self._replay()

    def restore(self, folders: Folders) -> bool:
        """Bring the run to where the resumed checkpoint was, and say if one was."""
        runner = self._runner
        if found_nothing_to_resume(runner):
            folders.check_nothing_to_resume()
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
        runner, info = self._runner, self._runner.message_hub.get_info
        max_iters = info('max_iters', runner.max_iters)
        max_epochs = info('max_epochs', 1)
        # The stock iteration loop says that it has one epoch.
        length = max_iters // max_epochs if max_epochs > 1 or runner.epoch else None
        self._feed.assume_stock_loop(runner.iter)
        self._set_progress(runner.epoch, runner.iter, length)
        if info('loop_stage') == 'val':
            self.validated_at = runner.iter
        if self._schedule.choose(max_iters, None):
            self._replay()
        runner.logger.info(
            'The checkpoint is from a stock loop. Main goes on from the place that its '
            'iteration implies, and other sources start from their beginning.'
        )

    def _set_progress(self, epoch: int, iteration: int, length: int | None) -> None:
        if self._epoch_length is None:
            epoch = 0
        elif length is None:
            epoch = iteration // self._epoch_length
        elif length != self._epoch_length:
            raise CheckpointError(
                f'cannot resume: an epoch had {length} iterations, and now has '
                f'{self._epoch_length}. Set epoch_length={length} in train_cfg to keep '
                'it.'
            )
        self.epochs_done = epoch
        set_progress(self._runner.train_loop, epoch, iteration)

    def _replay(self) -> None:
        history = self._runner.message_hub.get_info('omni/evaluation') or {}
        is_validated = self.validated_at == self._runner.iter
        self._schedule.replay(history.get('records', []), is_validated)

    def _warn_inside_window(self, subject: str) -> None:
        window = accumulation(self._runner.optim_wrapper)
        if made := self._feed.plan.cursor.steps % window:
            self._runner.logger.warning(
                f'{subject} saved inside an accumulation window, after {made} of its '
                f'{window} steps. Their gradients are not in it, so a resume from it '
                'cannot be exact.'
            )
