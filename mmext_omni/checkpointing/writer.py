"""Writes a checkpoint and its pointer, in an order that a kill cannot spoil."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.runner import Runner

from ..errors import CheckpointError
from ..files import commit, flush
from .background import Chores
from .finite import FiniteWeights
from .placing import NEXT_POINTER, POINTER, draft_name, put_in_place, remove
from .removals import DeferredRemovals
from .snapshots import Snapshots, Write


class AtomicSaver:
    """Stands for the Runner before ``CheckpointHook``. A save is all or nothing.

    Args:
        runner: The Runner.
        backend: Is told of each file that is written.
        weights: Are checked first.
        snapshots: Takes what is saved.
        chores: Writes it.
        resumable: Save the optimizer and the schedulers, whatever the hook says.
    """

    def __init__(
        self,
        runner: Runner,
        backend: DeferredRemovals,
        weights: FiniteWeights,
        snapshots: Snapshots,
        chores: Chores,
        resumable: bool,
    ) -> None:
        self._runner, self._backend, self._resumable = runner, backend, resumable
        self._weights, self._snapshots, self._chores = weights, snapshots, chores

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def save_checkpoint(
        self, out_dir: str, filename: str, is_latest: bool = False, **options: object
    ) -> None:
        """Save as the Runner does. ``is_latest`` also moves ``last_checkpoint``."""
        if self._resumable:
            has_schedulers = bool(self._runner.param_schedulers)
            options.update(save_optimizer=True, save_param_scheduler=has_schedulers)
        path = str(self._backend.join_path(out_dir, filename))
        self._chores.wait()  # so that there is never a second copy in memory
        # Only a folder needs all ranks. A user's hook may save a file on rank 0 alone.
        self._weights.check(together=self._snapshots.are_folders)
        write, name = self._snapshots.take(**options), [draft_name()]
        if self._snapshots.are_folders:
            broadcast_object_list(name)
        draft = Path(path).with_name(name[0])
        self._chores.add(
            partial(self._write, write, path, draft, is_latest, is_main_process())
        )
        self._backend.spare(path)

    def _write(
        self, write: Write, path: str, draft: Path, is_latest: bool, leads: bool
    ) -> None:
        pointer = Path(self._runner.work_dir, NEXT_POINTER)
        is_remote = not self._backend.are_local
        try:
            # An object store shows an upload only once it is whole.
            write(path if is_remote else str(draft))
            if leads:
                if is_latest:
                    pointer.write_text(path)
                    flush(pointer)
                if not is_remote:
                    put_in_place(draft, Path(path))
                if is_latest:
                    commit(pointer, pointer.with_name(POINTER))
        except OSError as error:
            raise CheckpointError(
                f'cannot write {path} ({error}). The earlier checkpoints are intact: '
                'make room, or mend the folder, and resume.'
            ) from error
        finally:
            if leads:
                with suppress(OSError):
                    pointer.unlink(missing_ok=True)
                    remove(draft)
