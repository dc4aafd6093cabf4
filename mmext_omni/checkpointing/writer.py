"""Writes a checkpoint and its pointer, in an order that a kill cannot spoil."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path

from mmengine.dist import is_main_process
from mmengine.runner import Runner

from ..errors import CheckpointError
from ..files import commit, flush
from .background import Chores
from .placing import DRAFT, NEXT_POINTER, POINTER, put_in_place, remove
from .removals import DeferredRemovals
from .snapshots import Snapshots, Write


class AtomicSaver:
    """What ``CheckpointHook`` uses of a Runner, with a save that is all or nothing.

    Args:
        runner: The Runner.
        backend: Is told of each file that is written.
        snapshots: Takes what is saved.
        chores: Writes it.
        resumable: Save the optimizer and the schedulers, whatever the hook says.
    """

    def __init__(
        self,
        runner: Runner,
        backend: DeferredRemovals,
        snapshots: Snapshots,
        chores: Chores,
        resumable: bool,
    ) -> None:
        self._runner, self._backend, self._resumable = runner, backend, resumable
        self._snapshots, self._chores = snapshots, chores
        self.logger, self.message_hub = runner.logger, runner.message_hub
        self.epoch, self.iter = runner.epoch, runner.iter

    def save_checkpoint(
        self, out_dir: str, filename: str, is_latest: bool = False, **options: object
    ) -> None:
        """Save as the Runner does. ``is_latest`` also moves ``last_checkpoint``."""
        if self._resumable:
            has_schedulers = bool(self._runner.param_schedulers)
            options.update(save_optimizer=True, save_param_scheduler=has_schedulers)
        path = str(self._backend.join_path(out_dir, filename))
        self._chores.wait()  # so that there is never a second copy in memory
        write = self._snapshots.take(**options)
        self._chores.add(
            partial(self._write, write, path, is_latest, is_main_process())
        )
        self._backend.spare(path)

    def _write(self, write: Write, path: str, is_latest: bool, leads: bool) -> None:
        pointer = Path(self._runner.work_dir, NEXT_POINTER)
        is_remote, draft = '://' in path, Path(path).with_name(DRAFT)
        try:
            if leads and not is_remote:
                remove(draft)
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
