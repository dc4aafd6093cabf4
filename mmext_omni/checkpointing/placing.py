"""Puts a checkpoint in place, or deletes it, whether it is a file or a folder."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

from ..files import commit, flush
from .shards import REST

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
    return path.is_file() or (path / REST).exists()


def put_in_place(draft: Path, target: Path) -> None:
    """Rename a file or a folder. A ``target`` of its kind is whole at every moment."""
    flush(draft)
    if not (draft.is_dir() and (target / REST).exists()):
        if draft.is_dir() or (target / REST).exists():  # of a run in the other form
            remove(target)
        commit(draft, target)
        return
    # No folder can be renamed over another, but the file that names the shards can.
    former = set(target.iterdir()) - {target / REST}
    for path in sorted(draft.iterdir(), key=lambda path: path.name == REST):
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
