"""Claims the work dir for a run, before anything in it is read or written."""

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
from .work_dir import CheckpointFolders, check_no_orphan_checkpoints, set_aside


class WorkDirHook(RunnerHook):
    """Locks the work dir, and moves an earlier run's files out of a new run's way."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        savers = (hook for hook in runner.hooks if isinstance(hook, CheckpointHook))
        self.folders = CheckpointFolders(runner.work_dir, savers)
        self._exit_stack: ExitStack | None = None
        self._has_entered = False
        #: Identifies the loaded checkpoint, so that the ranks can compare theirs.
        self._loaded = 'no checkpoint'

    def enter(self, runner: Runner) -> None:
        """Claim the work dir, ahead of a start-up that may be long. A collective.

        The lock is released on return, since the start-up may fail.
        """
        if not self._has_entered:
            with ExitStack() as stack:
                self._claim(runner, stack)
            self._has_entered = True

    def before_run(self, runner: Runner) -> None:
        # A test may run beside the training that it scores.
        if not is_training(runner) or self._exit_stack is not None:
            return
        with ExitStack() as stack:
            stack.enter_context(formatting_once())
            self._claim(runner, stack)
            self._exit_stack = stack.pop_all()
        when_training_ends(runner, self._release)

    def _claim(self, runner: Runner, stack: ExitStack) -> None:
        folders = self.folders
        with failing_together():
            if is_main_process():
                stack.callback(WorkDirLock(runner.work_dir).release)
                folders.finish_interrupted_save()
                if resumes_from_latest(runner) and folders.has_latest_checkpoint():
                    folders.repoint_to_local_copy()
        start = self._resume_path(runner)
        _check_ranks_start_alike(_describe(start))
        is_resumed_by_hand = getattr(built_train_loop(runner), 'iter', 0) > 0
        is_new = start is None and not is_resumed_by_hand
        if is_new and is_to_resume(runner):
            check_no_orphan_checkpoints(folders)
        barrier()  # no rank looks while the files move
        if is_main_process() and (is_new or self._is_from_another_run(runner, start)):
            self._set_aside(runner)
            if start is not None:
                folders.point_at(start)
        barrier()

    def _is_from_another_run(self, runner: Runner, start: str | None) -> bool:
        """Return whether this is the first resume from a file in another folder."""
        if start is None or resumes_from_latest(runner) or not os.path.exists(start):
            return False
        return not (self.folders.is_own(start) or self.folders.points_at(start))

    def _resume_path(self, runner: Runner) -> str | None:
        """Return the checkpoint that the Runner is going to resume from."""
        if not resumes_from_latest(runner):
            named = os.path.expanduser(checkpoint_to_load(runner) or '')
            return named if is_to_resume(runner) else None
        has_latest = self.folders.has_latest_checkpoint()
        return find_latest_checkpoint(runner.work_dir) if has_latest else None

    def _set_aside(self, runner: Runner) -> None:
        weight_settings = [
            getattr(module, 'init_cfg', None) for module in runner.model.modules()
        ]
        weight_settings += [
            task.load_from for task in routes_of(runner.model).tasks.values()
        ]
        in_use = texts_in(
            [checkpoint_to_load(runner), weight_settings, runner.cfg.to_dict()]
        )
        set_aside(self.folders, runner.timestamp, in_use)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if is_to_resume(runner):
            meta = checkpoint.get('meta', {})
            self._loaded = f'iteration {meta.get("iter")}, saved at {meta.get("time")}'

    def before_train(self, runner: Runner) -> None:
        _check_ranks_start_alike(self._loaded)
        # Only now, so that going back by mistake costs nothing if it is refused.
        if (
            is_to_resume(runner)
            and not resumes_from_latest(runner)
            and is_main_process()
        ):
            self.folders.point_at(str(self._resume_path(runner)))
        self.folders.disown_other_files(runner.message_hub)

    def after_run(self, runner: Runner) -> None:
        self._release()

    def _release(self) -> None:
        stack, self._exit_stack = self._exit_stack, None
        if stack is not None:
            stack.close()


def _describe(start: str | None) -> str:
    if start is None:
        return 'no checkpoint'
    name = Path(start).name
    if '://' in start or os.path.exists(start):
        return name
    return f'{name}, which it cannot find'


def _check_ranks_start_alike(start: str) -> None:
    first, *others = all_gather_object(start)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ConfigError(
                f'rank 0 would start from {first}, but rank {rank} from {other}. Put '
                'the work dir on a file system that all ranks share, or copy the '
                'checkpoint to each machine and name it with --resume FILE.'
            )
