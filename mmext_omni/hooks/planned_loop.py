"""What a hook can ask of this package's train loops, and of no stock one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from mmengine.runner import BaseLoop, Runner


class PlannedLoop(BaseLoop):
    """A train loop that follows a plan."""

    #: What to undo when ``run`` ends, however it ends. Hooks may add to it.
    cleanup: ExitStack
    #: Whether the run validates.
    validates: bool

    @property
    def steps(self) -> int:
        """The steps made so far, which is what ``accumulative_counts`` counts."""
        raise NotImplementedError

    @property
    def iterations_done(self) -> int:
        """``iter``, or one more while the hooks of ``after_train_iter`` run."""
        raise NotImplementedError


def when_training_ends(runner: Runner, undo: Callable[[], None]) -> None:
    """Call ``undo`` even after a failure, of which no hook is told, if the loop can."""
    if isinstance(runner.train_loop, PlannedLoop):
        runner.train_loop.cleanup.callback(undo)
