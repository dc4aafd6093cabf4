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

#: Moves only once the checkpoint that it names is whole.
POINTER = 'last_checkpoint'
#: Names the checkpoint that is about to be renamed into place.
NEXT_POINTER = '.last_checkpoint.next'


def draft_name() -> str:
    """A new one for each save, since NFS remembers what a name stood for."""
    return f'.checkpoint.{uuid.uuid4().hex[:12]}.partial'


def drafts_in(folder: Path) -> list[Path]:
    """The checkpoints that are being written there, or that a kill has left."""
    return list(folder.glob('.checkpoint*.partial'))


def is_latest(work_dir: Path, path: str) -> bool:
    """Whether ``last_checkpoint`` names ``path``."""
    pointer = work_dir / POINTER
    named = pointer.read_text().strip() if pointer.exists() else None
    return bool(named) and Path(str(named)).resolve() == Path(path).resolve()


def is_in_place(path: Path) -> bool:
    """Whether a file stands at ``path``, or a folder that is a checkpoint."""
    return path.is_file() or (path / MANIFEST_FILE).exists()


def put_in_place(draft: Path, target: Path) -> None:
    """Rename a file or a folder. A ``target`` of its kind is whole at every moment."""
    flush(draft)
    if not (draft.is_dir() and (target / MANIFEST_FILE).exists()):
        if (
            draft.is_dir() or (target / MANIFEST_FILE).exists()
        ):  # of a run in the other form
            remove(target)
        commit(draft, target)
        return
    # No folder can be renamed over another, but the file that names the shards can.
    former = set(target.iterdir()) - {target / MANIFEST_FILE}
    for path in sorted(draft.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
        commit(path, target / path.name)
    for path in former:  # nothing names these, so a kill may leave a part
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
    draft.rmdir()


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there, and leave no part under its name."""
    if path.is_dir():
        doomed = path.with_name('.checkpoint.doomed')
        shutil.rmtree(doomed, ignore_errors=True)
        os.rename(path, doomed)
        shutil.rmtree(doomed)
    else:
        path.unlink(missing_ok=True)


class DeferredRemovals:
    """What ``CheckpointHook`` uses of a file backend. Removals await ``carry_out``."""

    def __init__(self, backend: LocalBackend, work_dir: str) -> None:
        self._backend, self._work_dir = backend, Path(work_dir)
        self.join_path = backend.join_path
        self.isfile, self.isdir = backend.isfile, backend.isdir
        kind = type(getattr(backend, 'client', backend))
        #: Whether a path means what it does to Python. Another backend may map it.
        self.are_local = kind in (LocalBackend, HardDiskBackend)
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
                if is_latest(self._work_dir, path):  # a best file that was resumed from
                    self._doomed.append(path)
                elif self._backend.isfile(path):
                    self._backend.remove(path)
                elif self.are_local and Path(path).is_dir():
                    remove(Path(path))
                elif self._backend.isdir(path):
                    self._backend.rmtree(path)
            except OSError as error:
                log(f'Cannot delete {path} ({error}). The next save tries again.')
                self._doomed.append(path)


def check_writable(out_dir: str, is_local: bool, by_every_rank: bool) -> None:
    """Refuse now a folder in which the first save would fail. A collective."""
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
            f"cannot write checkpoints to {out_dir} ({error}). Mend the hook's out_dir."
        ) from error
