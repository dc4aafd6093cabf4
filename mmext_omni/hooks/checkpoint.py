"""Checkpoints by the clock, in the background, and when the job is preempted."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack
from typing import Any

from mmengine.dist import barrier, is_main_process
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, Runner

from ..agreement import Volunteer, Vote
from ..checkpointing.chances import Chances
from ..checkpointing.signals import (
    EXIT_PREEMPTED,
    StopRequest,
    Stuck,
    exiting_on_signal,
)
from ..checkpointing.stock_epoch import note_epoch_start, skipping_trained_batches
from ..compat.distributed import acting_alone
from ..compat.optim import accumulation, is_spread_over_ranks
from ..compat.runner import built_train_loop
from ..errors import check_positive
from ..evaluation.score import SCORE
from ..loading.workers import shield_workers, unshield_workers
from .atomic import AtomicCheckpointHook
from .planned_loop import PlannedLoop, when_training_ends
from .work_dir import WorkDirHook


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
        self.every_minutes, self.resumable_best = every_minutes, resumable_best
        self.background, self._handlers = background, ExitStack()
        # Already now, since the stock iteration loop starts workers as it is built.
        shield_workers(self)

    def before_run(self, runner: Runner) -> None:
        WorkDirHook.of(runner).before_run(runner)
        if built_train_loop(runner) is not None:
            self._handlers.enter_context(exiting_on_signal())
            when_training_ends(runner, self._stand_down)

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        self._chances = Chances(accumulation(runner.optim_wrapper))
        self._saved_iter, self._saved_time = runner.iter, time.monotonic()
        shield_workers(self)
        self._clock, self._volunteer = Vote(), Volunteer()
        is_planned = isinstance(loop := runner.train_loop, PlannedLoop)
        self._stop = StopRequest(breaks_waits=is_planned)
        self._handlers.enter_context(self._stop.listening())
        if is_planned:
            loop.cleanup.push(self._exit_if_stuck)
        elif isinstance(loop, EpochBasedTrainLoop):
            self._handlers.enter_context(skipping_trained_batches(runner))

    def before_train_epoch(self, runner: Runner) -> None:
        loop = runner.train_loop
        if isinstance(loop, EpochBasedTrainLoop) and not isinstance(loop, PlannedLoop):
            note_epoch_start(runner)

    def after_train_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: object = None,
        outputs: object = None,
    ) -> None:
        self._chores.check()
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        loop = runner.train_loop
        steps = loop.steps if isinstance(loop, PlannedLoop) else runner.iter + 1
        if not self._chances.is_one(steps) or self.is_last_train_iter(runner):
            return
        if self._stop.is_agreed():
            self._save_to_stop(runner.iter + 1)
            barrier()  # launchers kill all ranks when the first one exits
            raise SystemExit(EXIT_PREEMPTED)
        if self.every_minutes:
            is_time = time.monotonic() - self._saved_time >= 60 * self.every_minutes
            if self._clock.poll(is_time and is_main_process()):
                self._save_interim(runner.iter + 1)

    def after_train(self, runner: Runner) -> None:
        super().after_train(runner)
        self._stand_down()

    def after_run(self, runner: Runner) -> None:
        self._stand_down()

    def _stand_down(self) -> None:
        with self._handlers:
            self._handlers.callback(unshield_workers, self)
            self._finish_writing()

    def _exit_if_stuck(self, kind: object, error: object, traceback: object) -> None:
        """The other ranks wait for this one in a collective, so it saves by itself."""
        if not isinstance(error, Stuck):
            return
        runner = self._runner
        if self._snapshots.are_folders or is_spread_over_ranks(runner.optim_wrapper):
            runner.logger.error(
                'Stopped by a signal while loading hangs. A rank cannot save a sharded '
                'run alone, so go on from the last checkpoint.'
            )
        else:
            with self._volunteer.stepping_up() as is_first, acting_alone():
                if is_first:
                    self._save_to_stop(runner.train_loop.iterations_done)
        raise SystemExit(EXIT_PREEMPTED) from None

    def _save_to_stop(self, iteration: int) -> None:
        resumable = self.save_optimizer and self.save_param_scheduler
        if self._saved_iter != iteration or not resumable:
            self._save_interim(iteration)
        self._chores.wait()
        is_heard = self._runner.rank == 0 or not is_main_process()
        self._runner.logger.log(
            logging.WARNING if is_heard else logging.ERROR,  # a rank that acts alone
            f'Stopped by a signal, and saved at iteration {iteration}. Exiting with '
            f'status {EXIT_PREEMPTED}; go on with --resume.',
        )
        self._runner.visualizer.close()

    def _save_interim(self, iteration: int) -> None:
        """Save off the schedule, to a file that the next save of any kind replaces."""
        runner = self._runner
        runner.logger.info(f'Saving checkpoint at {iteration} iterations')
        meta = dict(epoch=runner.epoch, iter=iteration)
        self._save(f'iter_{iteration}.pth', meta, interim=True)

    def _save(self, filename: str, meta: dict[str, int], interim: bool) -> None:
        super()._save(filename, meta, interim)
        self._saved_iter, self._saved_time = meta['iter'], time.monotonic()
