"""Makes the work dir the run's own, before anything in it is read or written."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, barrier, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner, find_latest_checkpoint

from ..compat.config import formatting_once
from ..compat.runner import (
    built_train_loop,
    checkpoint_to_load,
    is_to_resume,
    is_training,
    resumes_from_latest,
)
from ..distributed.collectives import failing_together
from ..extension import RunnerHook, when_training_ends
from ..sources.routes import routes_of
from ..utils.errors import ConfigError
from ..utils.settings import texts_in
from .lock import WorkDirLock
from .work_dir import CheckpointFolders, check_none_lost_its_pointer, set_aside


class WorkDirHook(RunnerHook):
    """Locks the work dir, and moves an earlier run's files out of a new run's way."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        savers = (hook for hook in runner.hooks if isinstance(hook, CheckpointHook))
        self.folders = CheckpointFolders(runner.work_dir, savers)
        self._undo: ExitStack | None = None
        self._has_entered = False
        #: What tells the checkpoint that was loaded from any other.
        self._loaded = 'no checkpoint'

    def enter(self, runner: Runner) -> None:
        """Settle whose the work dir is, ahead of a start-up that may be long.

        It is a collective, and holds the lock only meanwhile, as that may fail.
        """
        if not self._has_entered:
            with ExitStack() as undo:
                self._settle(runner, undo)
            self._has_entered = True

    def before_run(self, runner: Runner) -> None:
        # A test may run beside the training that it scores.
        if not is_training(runner) or self._undo is not None:
            return
        with ExitStack() as undo:
            undo.enter_context(formatting_once())
            self._settle(runner, undo)
            self._undo = undo.pop_all()
        when_training_ends(runner, self._leave)

    def _settle(self, runner: Runner, undo: ExitStack) -> None:
        folders = self.folders
        with failing_together():
            if is_main_process():
                undo.callback(WorkDirLock(runner.work_dir).release)
                folders.finish_interrupted_save()
                if resumes_from_latest(runner) and folders.has_latest_checkpoint():
                    folders.point_at_own_file()
        start = self._start(runner)
        _check_one_start(_describe(start))
        is_resumed_by_hand = getattr(built_train_loop(runner), 'iter', 0) > 0
        is_new = start is None and not is_resumed_by_hand
        if is_new and is_to_resume(runner):
            check_none_lost_its_pointer(folders)
        barrier()  # no rank looks while the files move
        if is_main_process() and (is_new or self._is_another_runs(runner, start)):
            self._set_aside(runner)
            if start is not None:
                folders.point_at(start)
        barrier()

    def _is_another_runs(self, runner: Runner, start: str | None) -> bool:
        """Whether it is to resume from a file in another folder, for the first time."""
        if start is None or resumes_from_latest(runner) or not os.path.exists(start):
            return False
        return not (self.folders.is_own(start) or self.folders.points_at(start))

    def _start(self, runner: Runner) -> str | None:
        """Return the checkpoint that the Runner is going to resume from."""
        if not resumes_from_latest(runner):
            named = os.path.expanduser(checkpoint_to_load(runner) or '')
            return named if is_to_resume(runner) else None
        has_one = self.folders.has_latest_checkpoint()
        return find_latest_checkpoint(runner.work_dir) if has_one else None

    def _set_aside(self, runner: Runner) -> None:
        starts = [getattr(one, 'init_cfg', None) for one in runner.model.modules()]
        starts += [task.load_from for task in routes_of(runner.model).tasks.values()]
        in_use = texts_in([checkpoint_to_load(runner), starts, runner.cfg.to_dict()])
        set_aside(self.folders, runner.timestamp, in_use)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if is_to_resume(runner):
            meta = checkpoint.get('meta', {})
            self._loaded = f'iteration {meta.get("iter")}, saved at {meta.get("time")}'

    def before_train(self, runner: Runner) -> None:
        _check_one_start(self._loaded)
        # Only now, so that going back by mistake costs nothing if it is refused.
        if (
            is_to_resume(runner)
            and not resumes_from_latest(runner)
            and is_main_process()
        ):
            self.folders.point_at(str(self._start(runner)))
        self.folders.disown_other_files(runner.message_hub)

    def after_run(self, runner: Runner) -> None:
        self._leave()

    def _leave(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()


def _describe(start: str | None) -> str:
    if start is None:
        return 'no checkpoint'
    is_there = '://' in start or os.path.exists(start)
    return Path(start).name + ('' if is_there else ', which it cannot find')


def _check_one_start(own: str) -> None:
    first, *others = all_gather_object(own)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ConfigError(
                f'rank 0 would start from {first}, but rank {rank} from {other}. Put '
                'the work dir on a file system that all ranks share, or copy the '
                'checkpoint to each machine and name it with --resume FILE.'
            )
