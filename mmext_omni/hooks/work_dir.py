"""Makes the work dir the run's own, before anything in it is read or written."""

from __future__ import annotations

from contextlib import ExitStack

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from ..checkpointing.folders import Folders
from ..checkpointing.lock import WorkDirLock
from ..compat.config import formatting_once
from ..compat.runner import built_train_loop, resumes_from_latest
from ..ranks import failing_together
from .planned_loop import when_training_ends
from .single import single_hook


class WorkDirHook(Hook):
    """Registered by the Omni train loops and ``OmniCheckpointHook``, once a Runner."""

    priority = 'HIGHEST'

    def __init__(self, runner: Runner) -> None:
        savers = (hook for hook in runner.hooks if isinstance(hook, CheckpointHook))
        self.folders = Folders(runner.work_dir, savers)
        self._undo: ExitStack | None = None

    @classmethod
    def of(cls, runner: Runner) -> WorkDirHook:
        """That of ``runner``, which gets one if it has none."""
        return single_hook(runner, cls, lambda: cls(runner))

    def before_run(self, runner: Runner) -> None:
        # A test may run beside the training that it scores.
        if built_train_loop(runner) is None or self._undo is not None:
            return
        with ExitStack() as undo:
            undo.enter_context(formatting_once())
            with failing_together():
                if is_main_process():
                    undo.callback(WorkDirLock(runner.work_dir).release)
                    self.folders.finish_interrupted_save()
                    if resumes_from_latest(runner):
                        self.folders.point_at_own_file()
            if resumes_from_latest(runner) and not self.folders.has_latest_checkpoint():
                self.folders.start_afresh()
            self._undo = undo.pop_all()
        when_training_ends(runner, self._leave)

    def before_train(self, runner: Runner) -> None:
        self.folders.disown_other_files(runner.message_hub)

    def after_run(self, runner: Runner) -> None:
        self._leave()

    def _leave(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()
