"""The checkpoint hook's file operations, in an order that a kill cannot spoil."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list, get_rank, is_main_process
from mmengine.fileio import LocalBackend
from mmengine.runner import Runner

from ..errors import CheckpointError, ConfigError, log
from ..files import commit, flush
from ..ranks import failing_together
from .background import Chores
from .shards import put_in_place, remove
from .snapshots import Snapshots, Write

POINTER = 'last_checkpoint'
_NEXT_POINTER = '.last_checkpoint.next'
# One name for all, so that the next save overwrites what a kill left.
_DRAFT = '.checkpoint.partial'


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
        pointer = Path(self._runner.work_dir, _NEXT_POINTER)
        is_remote, draft = '://' in path, Path(path).with_name(_DRAFT)
        try:
            if leads and not is_remote:
                remove(draft)
            # An object store shows an upload only once it is whole.
            write(path if is_remote else str(draft))
            if leads:
                _announce(path, pointer, is_latest)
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


def check_writable(out_dir: str, by_every_rank: bool) -> None:
    """Refuse now a folder in which the first save would fail. A collective."""
    if '://' in str(out_dir):
        if by_every_rank:
            raise ConfigError(
                f'a sharded checkpoint cannot go to {out_dir}. Give the hook an '
                'out_dir on a file system that all ranks share.'
            )
        return
    with ExitStack() as stack:
        trial = [None]
        with failing_together():
            if is_main_process():
                trial = [stack.enter_context(_trial_file(out_dir)).name]
        broadcast_object_list(trial)
        with failing_together():
            if by_every_rank and not Path(str(trial[0])).exists():
                raise ConfigError(
                    f'rank {get_rank()} does not see the {out_dir} of rank 0, in which '
                    'it would write its share. Use a file system that all ranks share.'
                )


def _trial_file(out_dir: str) -> Any:
    try:
        Path(out_dir).mkdir(parents=True, exist_ok=True)
        return tempfile.NamedTemporaryFile(dir=out_dir, prefix='.trial')
    except OSError as error:
        raise ConfigError(
            f"cannot write checkpoints to {out_dir} ({error}). Mend the hook's out_dir."
        ) from error


def _announce(path: str, pointer: Path, is_latest: bool) -> None:
    if is_latest:
        pointer.write_text(path)
        flush(pointer)


def has_latest_checkpoint(work_dir: str) -> bool:
    """Whether a resume will find a ``last_checkpoint`` in ``work_dir``."""
    return Path(work_dir, POINTER).exists() or _lacks_only_pointer(work_dir)


def finish_interrupted_save(work_dir: str) -> None:
    """Move ``last_checkpoint`` on, if a kill came between the file and the pointer."""
    pointer = Path(work_dir, _NEXT_POINTER)
    if _lacks_only_pointer(work_dir):
        commit(pointer, pointer.with_name(POINTER))
    pointer.unlink(missing_ok=True)


def _lacks_only_pointer(work_dir: str) -> bool:
    pointer = Path(work_dir, _NEXT_POINTER)
    if not pointer.exists():
        return False
    saved = Path(pointer.read_text())
    return saved.exists() and not (saved.parent / _DRAFT).exists()


class DeferredRemovals:
    """What ``CheckpointHook`` uses of a file backend. Removals await ``carry_out``."""

    def __init__(self, backend: LocalBackend) -> None:
        self._backend = backend
        self.join_path = backend.join_path
        self.isfile, self.isdir = backend.isfile, backend.isdir
        self._doomed: list[str] = []

    def remove(self, path: str) -> None:
        """Note that ``path`` is to go."""
        self._doomed.append(str(path))

    rmtree = remove

    def spare(self, path: str) -> None:
        """Keep ``path`` after all, since it has been written anew."""
        self._doomed = [doomed for doomed in self._doomed if doomed != path]

    def carry_out(self) -> None:
        """Remove what was noted. What cannot be removed is tried again next time."""
        doomed, self._doomed = self._doomed, []
        for path in doomed:
            try:
                if self._backend.isfile(path):
                    self._backend.remove(path)
                elif Path(path).is_dir():
                    remove(Path(path))
                elif self._backend.isdir(path):
                    self._backend.rmtree(path)
            except OSError as error:
                log(f'Cannot delete {path} ({error}). The next save tries again.')
                self._doomed.append(path)
