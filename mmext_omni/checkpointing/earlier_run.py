"""Moves an earlier run's files out of a new run's way, so that none is lost."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..errors import CheckpointError, log
from ..evaluation.history import FILE_NAME as HISTORY
from ..files import replacing
from .folders import MOVING, Folders
from .placing import POINTER
from .shards import REST


def set_aside(folders: Folders, stamp: str, in_use: Iterable[str]) -> None:
    """Move them to ``before_STAMP`` in each folder. After a kill, this goes on.

    Args:
        folders: Those of the new run.
        stamp: When it began.
        in_use: Paths that it may read, as a restart would again. They are copied.
    """
    marker = folders.work_dir / MOVING
    files = _not_yet_aside([*folders.checkpoints(), *folders.best_files()])
    pointer = folders.work_dir / POINTER
    if not (files or pointer.exists() or marker.exists()):
        return
    if not marker.exists():
        with replacing(marker) as draft:
            draft.write_text(_free_name(folders, stamp))
    name, paths = marker.read_text(), map(os.path.expanduser, in_use)
    kept = {Path(path).resolve() for path in paths if os.path.exists(path)}
    kept &= {file.resolve() for file in files}
    for file in filter(Path.exists, [*files, folders.work_dir / HISTORY, pointer]):
        (home := file.parent / name).mkdir(exist_ok=True)
        if file.resolve() not in kept:
            file.rename(home / file.name)
        elif file.is_dir():
            shutil.copytree(file, home / file.name, dirs_exist_ok=True)
        else:
            shutil.copy2(file, home)
    marker.unlink()
    homes = ' and '.join(str(one / name) for one in folders if (one / name).exists())
    log(
        'This is a new run. The checkpoints and the history of the earlier one are now '
        f'in {homes}. To go on with that, name one of them: --resume FILE.'
    )


def check_none_lost_its_pointer(folders: Folders) -> None:
    """Refuse a resume that would start from zero beside checkpoints."""
    saved = _not_yet_aside(folders.checkpoints())
    if saved and not (folders.work_dir / MOVING).exists():
        newest = max(saved, key=lambda file: (len(file.name), file.name))
        raise CheckpointError(
            f'{newest.parent} holds checkpoints, such as {newest.name}, but the work '
            'dir has no last_checkpoint to say which is the latest. Name one with '
            '--resume FILE, or start afresh without --resume.'
        )


def _free_name(folders: Folders, stamp: str) -> str:
    suffixes = itertools.chain([''], (f'_{n}' for n in itertools.count(2)))
    names = (f'before_{stamp}{suffix}' for suffix in suffixes)
    return next(n for n in names if not any((one / n).exists() for one in folders))


def _not_yet_aside(files: Iterable[Path]) -> list[Path]:
    def signature(path: Path) -> tuple[int, int] | None:
        file = path / REST if path.is_dir() else path
        return (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None

    def has_copy(file: Path) -> bool:
        copies = (home / file.name for home in file.parent.glob('before_*'))
        return signature(file) in map(signature, copies)

    return [file for file in files if signature(file) and not has_copy(file)]
