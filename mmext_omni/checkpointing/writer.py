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
        copies: Copy each snapshot, since training goes on before it is written.
        is_local: Whether the file goes to a file system, and not through a backend.
    """

    def __init__(self, runner: Runner, copies: bool, is_local: bool) -> None:
        self._runner = runner
        self._copies = copies
        self._is_local = is_local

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
    """Runs a checkpoint's writes and removals in order, at once or in a thread.

    After a job has failed, no later job runs until the error has been raised.

    Args:
        background: Run the jobs in a thread, for which Python waits before it exits.
    """

    def __init__(self, background: bool) -> None:
        self._background = background
        self._executor: ThreadPoolExecutor | None = None
        self._last_job: Future[None] | None = None

    def add(self, job: Callable[[], None]) -> None:
        """Run ``job`` after all earlier jobs."""
        if not self._background:
            return job()

        def in_turn(earlier: Future[None] | None) -> None:
            if earlier is not None:
                earlier.result()
            job()

        self._executor = self._executor or ThreadPoolExecutor(1, 'checkpoint')
        self._last_job = self._executor.submit(in_turn, self._last_job)

    def check(self) -> None:
        """Raise the error of a failed job, if there is one, without waiting."""
        if self._last_job is not None and self._last_job.done():
            self.wait()

    def wait(self) -> None:
        """Wait until all jobs are done, and raise the error of any that failed."""
        executor, self._executor = self._executor, None
        last_job, self._last_job = self._last_job, None
        if executor is not None and last_job is not None:
            executor.shutdown()
            last_job.result()
