"""Puts checkpoints in place and deletes them, whether they are files or folders."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list, get_rank, is_main_process
from mmengine.fileio import HardDiskBackend, LocalBackend

from ..distributed.collectives import failing_together
from ..state.shards import MANIFEST_FILE
from ..utils.errors import ConfigError, log
from ..utils.files import commit, flush

#: Names the latest checkpoint. It is updated only once that checkpoint is complete.
POINTER = 'last_checkpoint'
#: Names the checkpoint that is about to be renamed into place.
NEXT_POINTER = '.last_checkpoint.next'


def draft_name() -> str:
    """Return a temporary name for a checkpoint that is being written.

    Each save gets a new name, since NFS caches what a name referred to.
    """
    return f'.checkpoint.{uuid.uuid4().hex[:12]}.partial'


def drafts_in(folder: Path) -> list[Path]:
    """List the checkpoints in ``folder`` that are unfinished, or left by a kill."""
    return list(folder.glob('.checkpoint*.partial'))


def is_latest(work_dir: Path, path: str) -> bool:
    """Return whether the work dir's ``last_checkpoint`` names ``path``."""
    pointer = work_dir / POINTER
    named = pointer.read_text().strip() if pointer.exists() else None
    return bool(named) and Path(str(named)).resolve() == Path(path).resolve()


def is_in_place(path: Path) -> bool:
    """Return whether ``path`` is a file, or a sharded checkpoint's folder."""
    return path.is_file() or (path / MANIFEST_FILE).exists()


def put_in_place(draft: Path, target: Path) -> None:
    """Rename ``draft``, which is a file or a folder, to ``target``.

    An existing ``target`` of the same kind is a whole checkpoint at every moment.
    """
    flush(draft)
    target_is_sharded = (target / MANIFEST_FILE).exists()
    if not (draft.is_dir() and target_is_sharded):
        if draft.is_dir() or target_is_sharded:  # any target is of the other kind
            remove(target)
        commit(draft, target)
        return
    # No folder can be renamed over another, but the file that names the shards can.
    old_paths = set(target.iterdir()) - {target / MANIFEST_FILE}
    for path in sorted(draft.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
        commit(path, target / path.name)
    for path in old_paths:  # nothing names these, so a kill here does no harm
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    draft.rmdir()


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists.

    A folder is renamed first, so that a kill leaves no part of it under its name.
    """
    if path.is_dir():
        trash = path.with_name('.checkpoint.doomed')
        shutil.rmtree(trash, ignore_errors=True)
        os.rename(path, trash)
        shutil.rmtree(trash)
    else:
        path.unlink(missing_ok=True)


class DeferredRemovals:
    """A ``CheckpointHook``'s file backend that delays removals until ``flush``."""

    def __init__(self, backend: LocalBackend, work_dir: str) -> None:
        self._backend, self._work_dir = backend, Path(work_dir)
        self.join_path = backend.join_path
        self.isfile, self.isdir = backend.isfile, backend.isdir
        kind = type(getattr(backend, 'client', backend))
        #: Whether paths are plain local paths. Another backend may map them elsewhere.
        self.are_local = kind in (LocalBackend, HardDiskBackend)
        self._pending: list[str] = []

    def remove(self, path: str) -> None:
        """Schedule ``path`` for removal."""
        self._pending.append(str(path))

    rmtree = remove

    def cancel(self, path: str) -> None:
        """Cancel the removal of ``path``, since it has been written again."""
        self._pending = [pending for pending in self._pending if pending != path]

    def flush(self) -> None:
        """Remove the scheduled paths. Any that fails is tried again next time."""
        paths, self._pending = self._pending, []
        for path in paths:
            try:
                if is_latest(self._work_dir, path):  # a best file that was resumed from
                    self._pending.append(path)
                elif self._backend.isfile(path):
                    self._backend.remove(path)
                elif self.are_local and Path(path).is_dir():
                    remove(Path(path))
                elif self._backend.isdir(path):
                    self._backend.rmtree(path)
            except OSError as error:
                log(f'Cannot delete {path} ({error}). The next save tries again.')
                self._pending.append(path)


def check_writable(out_dir: str, is_local: bool, by_every_rank: bool) -> None:
    """Refuse an ``out_dir`` in which the first save would fail. A collective."""
    if not is_local:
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
            f"cannot write checkpoints to {out_dir} ({error}). Fix the hook's out_dir."
        ) from error
