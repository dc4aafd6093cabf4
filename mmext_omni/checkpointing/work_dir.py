"""Finds a run's own checkpoints, and moves those of an earlier run out of its way."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from mmengine.logging import MessageHub

from ..evaluation.history import HISTORY_FILE
from ..state.shards import MANIFEST_FILE
from ..utils.errors import CheckpointError, ConfigError, log
from ..utils.files import commit, replacing
from ..utils.settings import get_setting
from .paths import NEXT_POINTER, POINTER, drafts_in, is_in_place, is_latest, remove

#: A marker file that exists while an earlier run's files move, and names their folder.
MOVING = '.setting_aside'


class CheckpointFolders:
    """The work dir, and each ``out_dir`` on a file system.

    Args:
        work_dir: The run's work dir.
        savers: The run's checkpoint hooks, before training, or their configs.
    """

    def __init__(self, work_dir: str, savers: Iterable[object]) -> None:
        self.work_dir = home = Path(os.path.abspath(work_dir))
        self._folders = [home]
        self._patterns = [r'(epoch|iter)_\d+\.pth']
        for saver in savers:
            out_dir = str(get_setting(saver, 'out_dir') or home)
            if '://' not in out_dir and out_dir != str(home):
                self._folders.append(Path(os.path.abspath(out_dir), home.name))
            if template := get_setting(saver, 'filename_tmpl'):
                literals = re.split(r'\{.*?\}', template)
                self._patterns.append(r'\d+'.join(map(re.escape, literals)))
        self._folders = list(dict.fromkeys(self._folders))

    def __iter__(self) -> Iterator[Path]:
        return iter(self._folders)

    def checkpoints(self) -> list[Path]:
        """List the checkpoints saved on the schedule, by the clock or at a signal."""
        return self._files_matching('|'.join(self._patterns))

    def best_files(self) -> list[Path]:
        """List the checkpoints that ``save_best`` wrote."""
        return self._files_matching(f'best_.+_({"|".join(self._patterns)})')

    def _files_matching(self, pattern: str) -> list[Path]:
        files = (file for folder in self for file in sorted(folder.glob('*')))
        return [file for file in files if re.fullmatch(pattern, file.name)]

    def has_latest_checkpoint(self) -> bool:
        """Return whether the run last started here has a ``last_checkpoint``."""
        has_pointer = (self.work_dir / POINTER).exists() or self._lacks_only_pointer()
        return has_pointer and not (self.work_dir / MOVING).exists()

    def finish_interrupted_save(self) -> None:
        """Complete a save that was killed just before it updated ``last_checkpoint``.

        Also delete any unfinished checkpoint.
        """
        pointer = self.work_dir / NEXT_POINTER
        if self._lacks_only_pointer():
            commit(pointer, self.work_dir / POINTER)
        pointer.unlink(missing_ok=True)
        for folder in self._folders:
            for draft in drafts_in(folder):
                remove(draft)

    def _lacks_only_pointer(self) -> bool:
        pointer = self.work_dir / NEXT_POINTER
        if not pointer.exists():
            return False
        named = pointer.read_text()  # a kill may have left it empty
        saved = Path(self._own_version_of(named) or named)
        folders = *self._folders, saved.parent
        return is_in_place(saved) and not any(map(drafts_in, folders))

    def is_own(self, path: str) -> bool:
        """Return whether ``path`` is directly in one of these folders."""
        parents = Path(path).parent.resolve(), Path(path).resolve().parent
        return any(folder.resolve() in parents for folder in self)

    def points_at(self, path: str) -> bool:
        """Return whether a restart would resume from ``path``."""
        return self.has_latest_checkpoint() and is_latest(self.work_dir, path)

    def point_at(self, path: str) -> None:
        """Make ``path`` the checkpoint from which a restart resumes."""
        with replacing(self.work_dir / POINTER) as draft:
            draft.write_text(path if '://' in path else os.path.abspath(path))

    def repoint_to_local_copy(self) -> None:
        """Point ``last_checkpoint`` at this run's copy of the file that it names.

        It holds an absolute path, which in a copied work dir leads to the original.
        """
        pointer = self.work_dir / POINTER
        named = pointer.read_text().strip() if pointer.exists() else ''
        if not named:
            return
        if (own_path := self._own_version_of(named)) is None:
            file = Path(named)
            if file.exists() and file.stat().st_mtime > pointer.stat().st_mtime:
                raise ConfigError(
                    f"last_checkpoint names {named}, which is not in this run's "
                    'folders, and has been written again since, perhaps by another '
                    'run. Name the checkpoint with --resume FILE.'
                )
            log(f"last_checkpoint names {named}, which is not in this run's folders.")
        elif own_path != named:
            self.point_at(own_path)

    def disown_other_files(self, hub: MessageHub) -> None:
        """Make the message hub name only checkpoints in this run's folders.

        Otherwise the checkpoint hook would delete the best file of the run that this
        one resumed from.
        """
        for key, path in list(hub.runtime_info.items()):
            if key.startswith(('best_ckpt', 'last_ckpt')) and isinstance(path, str):
                if own_path := self._own_version_of(path):
                    hub.update_info(key, own_path)
                else:
                    hub.pop_info(key)

    def _own_version_of(self, path: str) -> str | None:
        """Return the file in these folders that has the name of ``path``, if any.

        A remote ``path`` is returned as it is.
        """
        if '://' in path or self.is_own(path):
            return path
        namesakes = (folder / Path(path).name for folder in reversed(self._folders))
        return next((str(file) for file in namesakes if file.exists()), None)


def set_aside(folders: CheckpointFolders, stamp: str, in_use: Iterable[str]) -> None:
    """Move an earlier run's files to ``before_STAMP`` in each folder.

    After a kill, the next call finishes the move.

    Args:
        folders: The new run's folders.
        stamp: The time at which the new run began.
        in_use: Paths that the new run may read, also after a restart. They are
            copied, and not moved.
    """
    marker = folders.work_dir / MOVING
    files = _without_backup([*folders.checkpoints(), *folders.best_files()])
    pointer = folders.work_dir / POINTER
    if not (files or pointer.exists() or marker.exists()):
        return
    if not marker.exists():
        with replacing(marker) as draft:
            draft.write_text(_free_name(folders, stamp))
    name = marker.read_text()
    paths = map(os.path.expanduser, in_use)
    kept = {Path(path).resolve() for path in paths if os.path.exists(path)}
    kept &= {file.resolve() for file in files}
    for file in filter(Path.exists, [*files, folders.work_dir / HISTORY_FILE, pointer]):
        backup = file.parent / name
        backup.mkdir(exist_ok=True)
        if file.resolve() not in kept:
            file.rename(backup / file.name)
        elif file.is_dir():
            shutil.copytree(file, backup / file.name, dirs_exist_ok=True)
        else:
            shutil.copy2(file, backup)
    marker.unlink()
    backups = ' and '.join(
        str(folder / name) for folder in folders if (folder / name).exists()
    )
    log(
        'This is a new run. The checkpoints and the history of the earlier one are now '
        f'in {backups}. To go on with that, name one of them: --resume FILE.'
    )


def check_no_orphan_checkpoints(folders: CheckpointFolders) -> None:
    """Refuse a resume that would start from zero although checkpoints exist."""
    saved = _without_backup(folders.checkpoints())
    if saved and not (folders.work_dir / MOVING).exists():
        newest = max(saved, key=lambda file: (len(file.name), file.name))
        raise CheckpointError(
            f'{newest.parent} holds checkpoints, such as {newest.name}, but the work '
            'dir has no last_checkpoint to say which is the latest. Name one with '
            '--resume FILE, or start afresh without --resume.'
        )


def _free_name(folders: CheckpointFolders, stamp: str) -> str:
    suffixes = itertools.chain([''], (f'_{n}' for n in itertools.count(2)))
    names = (f'before_{stamp}{suffix}' for suffix in suffixes)
    return next(
        name
        for name in names
        if not any((folder / name).exists() for folder in folders)
    )


def _without_backup(files: Iterable[Path]) -> list[Path]:
    """Return the existing ``files`` that have no copy in a ``before_*`` folder."""

    def signature(path: Path) -> tuple[int, int] | None:
        file = path / MANIFEST_FILE if path.is_dir() else path
        return (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None

    def has_copy(file: Path) -> bool:
        copies = (backup / file.name for backup in file.parent.glob('before_*'))
        return signature(file) in map(signature, copies)

    return [file for file in files if signature(file) and not has_copy(file)]
