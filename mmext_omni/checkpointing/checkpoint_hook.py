"""Saves checkpoints by the clock, in the background, and when the job is preempted."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack
from typing import Any

from mmengine.dist import barrier, is_main_process
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, Runner

from ..compat.distributed import acting_alone
from ..compat.optim import accumulation, is_spread_over_ranks
from ..compat.runner import built_train_loop
from ..distributed.store import LeaderElection, RankVote
from ..evaluation.score import SCORE
from ..extension import OmniTrainLoop, when_training_ends
from ..loading.workers import shield_workers, unshield_workers
from ..utils.errors import check_positive
from .atomic_hook import AtomicCheckpointHook
from .signals import (
    EXIT_PREEMPTED,
    DataWaitInterrupted,
    StopRequest,
    exit_alone,
    exiting_on_signal,
    tell_job_script,
)
from .stock_epoch import note_epoch_start, skipping_trained_batches
from .work_dir_hook import WorkDirHook

_MOST_WINDOWS_WITHOUT_SAVE_POINT = 8


@HOOKS.register_module()
class OmniCheckpointHook(AtomicCheckpointHook):
    """A ``CheckpointHook`` for runs that may be preempted.

    On SIGTERM or SIGUSR1, all ranks save at the end of one accumulation window, and
    exit with status 75. Takes all arguments of ``CheckpointHook``, and:

    Args:
        every_minutes: Also save when this long has passed since the last save.
        resumable_best: Keep the optimizer and the schedulers in the best files too.
        background: Let training go on while a checkpoint is written.
    """

    def __init__(
        self,
        *args: Any,
        every_minutes: float | None = None,
        resumable_best: bool = False,
        background: bool = False,
        **kwargs: Any,
    ) -> None:
        if kwargs.get('save_best') == SCORE:  # a key whose rule mmengine cannot guess
            kwargs.setdefault('rule', 'greater')
        super().__init__(*args, **kwargs)
        if every_minutes is not None:
            check_positive('every_minutes', every_minutes)
        self.every_minutes = every_minutes
        self.resumable_best = resumable_best
        self.background = background
        self._exit_stack = ExitStack()
        # Already now, since the stock iteration loop starts workers as it is built.
        shield_workers(self)

    def before_run(self, runner: Runner) -> None:
        WorkDirHook.of(runner).before_run(runner)
        if built_train_loop(runner) is not None:
            self._exit_stack.enter_context(exiting_on_signal())
            when_training_ends(runner, self._clean_up)

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        self._save_points = SavePoints(accumulation(runner.optim_wrapper))
        self._saved_iter, self._saved_time = runner.iter, time.monotonic()
        shield_workers(self)
        self._timed_save_vote = RankVote()
        self._election = LeaderElection()
        loop = runner.train_loop
        is_omni_loop = isinstance(loop, OmniTrainLoop)
        self._stop = StopRequest(breaks_waits=is_omni_loop)
        self._exit_stack.enter_context(self._stop.listening())
        if is_omni_loop:
            loop.cleanup.push(self._exit_if_stuck)
        elif isinstance(loop, EpochBasedTrainLoop):
            self._exit_stack.enter_context(skipping_trained_batches(runner))

    def before_train_epoch(self, runner: Runner) -> None:
        loop = runner.train_loop
        has_epochs = isinstance(loop, EpochBasedTrainLoop)
        if has_epochs and not isinstance(loop, OmniTrainLoop):
            note_epoch_start(runner)

    def after_train_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: object = None,
        outputs: object = None,
    ) -> None:
        self._background.check()
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        loop = runner.train_loop
        steps = loop.steps if isinstance(loop, OmniTrainLoop) else runner.iter + 1
        if not self._save_points.can_save(steps) or self.is_last_train_iter(runner):
            return
        if self._stop.is_agreed():
            self._save_to_stop(runner.iter + 1)
            tell_job_script()
            barrier()  # launchers kill all ranks when the first one exits
            raise SystemExit(EXIT_PREEMPTED)
        if self.every_minutes:
            is_time = time.monotonic() - self._saved_time >= 60 * self.every_minutes
            if self._timed_save_vote.poll(is_time and is_main_process()):
                self._save_interim(runner.iter + 1)

    def after_train(self, runner: Runner) -> None:
        super().after_train(runner)
        self._clean_up()

    def after_run(self, runner: Runner) -> None:
        self._clean_up()

    def _clean_up(self) -> None:
        with self._exit_stack:
            self._exit_stack.callback(unshield_workers, self)
            self._finish_writing()

    def _exit_if_stuck(self, kind: object, error: object, traceback: object) -> None:
        """Save and exit, if a stop signal has interrupted a wait for data.

        This rank saves alone, since the others are waiting for it in a collective.
        """
        if not isinstance(error, DataWaitInterrupted):
            return
        runner = self._runner
        if self._writer.needs_all_ranks or is_spread_over_ranks(runner.optim_wrapper):
            runner.logger.error(
                'Stopped by a signal while loading hangs. A rank cannot save a sharded '
                'run alone, so go on from the last checkpoint.'
            )
        else:
            with self._election.elect() as is_first, acting_alone():
                if is_first:
                    self._save_to_stop(runner.train_loop.iterations_done)
        tell_job_script()
        raise exit_alone() from None

    def _save_to_stop(self, iteration: int) -> None:
        resumable = self.save_optimizer and self.save_param_scheduler
        if self._saved_iter != iteration or not resumable:
            self._save_interim(iteration)
        self._background.wait()
        shows_warnings = self._runner.rank == 0 or not is_main_process()
        self._runner.logger.log(
            logging.WARNING if shows_warnings else logging.ERROR,  # if it acts alone
            f'Stopped by a signal, and saved at iteration {iteration}. Exiting with '
            f'status {EXIT_PREEMPTED}; go on with --resume.',
        )
        self._runner.visualizer.close()

    def _save_interim(self, iteration: int) -> None:
        """Save outside the schedule, to a file that any later save replaces."""
        runner = self._runner
        runner.logger.info(f'Saving checkpoint at {iteration} iterations')
        meta = dict(epoch=runner.epoch, iter=iteration)
        self._save(f'iter_{iteration}.pth', meta, interim=True)

    def _save(self, filename: str, meta: dict[str, int], interim: bool) -> None:
        super()._save(filename, meta, interim)
        self._saved_iter, self._saved_time = meta['iter'], time.monotonic()


class SavePoints:
    """Picks the iterations after which a timed or a preemption save may happen.

    They are the iterations that end an accumulation ``window``. If a mix steps over
    every end, any iteration with an optimizer step will do.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._windows_done = 0
        self._iterations_since_save_point = 0

    def can_save(self, steps: int) -> bool:
        """Return whether the run may save now, after ``steps`` steps in all.

        Call it once after each iteration.
        """
        windows_done, steps_into_window = divmod(steps, self._window)
        has_stepped = windows_done > self._windows_done
        self._windows_done = windows_done
        if steps_into_window == 0:
            self._iterations_since_save_point = 0
            return True
        self._iterations_since_save_point += 1
        limit = _MOST_WINDOWS_WITHOUT_SAVE_POINT * self._window
        return has_stepped and self._iterations_since_save_point >= limit
