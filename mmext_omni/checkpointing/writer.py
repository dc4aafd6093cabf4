"""Takes a snapshot of the run, and writes it at once or in the background."""

from __future__ import annotations

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from mmengine.runner import Runner, save_checkpoint

from ..compat.optim import gathered_for_saving
from ..compat.runner import checkpoint_of
from ..extension import CheckpointWriter, ShardedModel, Write
from ..utils.settings import Settings


class FileWriter(CheckpointWriter):
    """Writes a checkpoint as one file, from rank 0.

    Args:
        runner: The Runner.
        copies: Whether training goes on before a snapshot is written.
        is_local: Whether it goes to a file system, and not through a backend.
    """

    def __init__(self, runner: Runner, copies: bool, is_local: bool) -> None:
        self._runner, self._copies, self._is_local = runner, copies, is_local

    def snapshot(self, **options: Any) -> Write:
        if not self._copies:
            return partial(self._save_now, options)
        with self._with_whole_optimizer(options):
            checkpoint = checkpoint_of(self._runner, **options)
        return partial(_save_copy, copy.deepcopy(checkpoint), options, self._is_local)

    def _save_now(self, options: dict[str, Any], path: str) -> None:
        folder, _, name = path.rpartition('/')
        with self._with_whole_optimizer(options):
            self._runner.save_checkpoint(folder, name, **options)

    def _with_whole_optimizer(self, options: Settings) -> AbstractContextManager[None]:
        if options.get('save_optimizer', True):
            return gathered_for_saving(self._runner.optim_wrapper)
        return nullcontext()


def checkpoint_writer(runner: Runner, copies: bool, is_local: bool) -> CheckpointWriter:
    """Return the writer that the Runner's model needs. A collective."""
    if isinstance(runner.model, ShardedModel):
        return runner.model.checkpoint_writer(runner, copies)
    return FileWriter(runner, copies, is_local)


def _save_copy(
    checkpoint: Any, options: dict[str, Any], is_local: bool, path: str
) -> None:
    if checkpoint is None:
        return
    if not is_local:
        backend = {
            key: options.get(key) for key in ('file_client_args', 'backend_args')
        }
        save_checkpoint(checkpoint, path, **backend)
        return
    # Straight to the file. mmengine would make two more copies, and hold the GIL.
    with open(path, 'wb') as file:
        torch.save(checkpoint, file)


class BackgroundWriter:
    """After one has failed, no later one runs until the failure has been raised.

    Args:
        background: Run them in a thread, for which Python waits before it exits.
    """

    def __init__(self, background: bool) -> None:
        self._background = background
        self._thread: ThreadPoolExecutor | None = None
        self._last: Future[None] | None = None

    def add(self, chore: Callable[[], None]) -> None:
        """Do ``chore`` after the earlier ones."""
        if not self._background:
            return chore()

        def in_turn(earlier: Future[None] | None) -> None:
            if earlier is not None:
                earlier.result()
            chore()

        self._thread = self._thread or ThreadPoolExecutor(1, 'checkpoint')
        self._last = self._thread.submit(in_turn, self._last)

    def check(self) -> None:
        """Raise a failure, if there has been one."""
        if self._last is not None and self._last.done():
            self.wait()

    def wait(self) -> None:
        """Until all are done. It raises a failure."""
        thread, last, self._thread, self._last = self._thread, self._last, None, None
        if thread is not None and last is not None:
            thread.shutdown()
            last.result()
