"""``last_checkpoint``, which moves only once the file that it names is whole."""

from __future__ import annotations

from pathlib import Path

from ..files import commit
from .placing import is_in_place

POINTER = 'last_checkpoint'
#: Names the checkpoint that is about to be renamed into place.
NEXT_POINTER = '.last_checkpoint.next'
#: One name for all, so that the next save overwrites what a kill left.
DRAFT = '.checkpoint.partial'


def has_latest_checkpoint(work_dir: str) -> bool:
    """Whether a resume will find a ``last_checkpoint`` in ``work_dir``."""
    return Path(work_dir, POINTER).exists() or _lacks_only_pointer(work_dir)


def finish_interrupted_save(work_dir: str) -> None:
    """Move ``last_checkpoint`` on, if a kill came between the file and the pointer."""
    pointer = Path(work_dir, NEXT_POINTER)
    if _lacks_only_pointer(work_dir):
        commit(pointer, pointer.with_name(POINTER))
    pointer.unlink(missing_ok=True)


def _lacks_only_pointer(work_dir: str) -> bool:
    pointer = Path(work_dir, NEXT_POINTER)
    if not pointer.exists():
        return False
    saved = Path(pointer.read_text())  # if a kill left it empty, this is '.'
    return is_in_place(saved) and not (saved.parent / DRAFT).exists()
