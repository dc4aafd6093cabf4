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

#: Stands in the work dir while an earlier run's files are moved, and says where to.
MOVING = '.setting_aside'


class CheckpointFolders:
    """The work dir, and each ``out_dir`` on a file system.

    Args:
        work_dir: The run's.
        savers: Its checkpoint hooks, before training, or their configs.
    """

    def __init__(self, work_dir: str, savers: Iterable[object]) -> None:
        self.work_dir = home = Path(os.path.abspath(work_dir))
        self._folders, self._names = [home], [r'(epoch|iter)_\d+\.pth']
        for saver in savers:
            out_dir = str(get_setting(saver, 'out_dir') or home)
            if '://' not in out_dir and out_dir != str(home):
                self._folders.append(Path(os.path.abspath(out_dir), home.name))
            if template := get_setting(saver, 'filename_tmpl'):
                literals = re.split(r'\{.*?\}', template)
                self._names.append(r'\d+'.join(map(re.escape, literals)))
        self._folders = list(dict.fromkeys(self._folders))

    def __iter__(self) -> Iterator[Path]:
        return iter(self._folders)

    def checkpoints(self) -> list[Path]:
        """Those that were saved on the schedule, by the clock or at a signal."""
        return self._named('|'.join(self._names))

    def best_files(self) -> list[Path]:
        """Those that ``save_best`` wrote."""
        return self._named(f'best_.+_({"|".join(self._names)})')

    def _named(self, pattern: str) -> list[Path]:
        files = (file for folder in self for file in sorted(folder.glob('*')))
        return [file for file in files if re.fullmatch(pattern, file.name)]

    def has_latest_checkpoint(self) -> bool:
        """Whether a resume will find a ``last_checkpoint`` of the run last started."""
        has_one = (self.work_dir / POINTER).exists() or self._lacks_only_pointer()
        return has_one and not (self.work_dir / MOVING).exists()

    def finish_interrupted_save(self) -> None:
        """Move ``last_checkpoint`` on, if a kill came between it and its file.

        Any draft is deleted.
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
        saved = Path(self._own(named) or named)
        folders = *self._folders, saved.parent
        return is_in_place(saved) and not any(map(drafts_in, folders))

    def is_own(self, path: str) -> bool:
        """Whether ``path`` is right in one of these folders."""
        parents = Path(path).parent.resolve(), Path(path).resolve().parent
        return any(folder.resolve() in parents for folder in self)

    def points_at(self, path: str) -> bool:
        """Whether a restart would go on from ``path``."""
        return self.has_latest_checkpoint() and is_latest(self.work_dir, path)

    def point_at(self, path: str) -> None:
        """Make ``path`` the checkpoint from which a restart goes on."""
        with replacing(self.work_dir / POINTER) as draft:
            draft.write_text(path if '://' in path else os.path.abspath(path))

    def point_at_own_file(self) -> None:
        """``last_checkpoint`` holds a whole path, which a copied folder keeps."""
        pointer = self.work_dir / POINTER
        if not pointer.exists() or not (named := pointer.read_text().strip()):
            return
        if (own := self._own(named)) is None:
            file = Path(named)
            if file.exists() and file.stat().st_mtime > pointer.stat().st_mtime:
                raise ConfigError(
                    f"last_checkpoint names {named}, which is not in this run's "
                    'folders, and has been written again since, perhaps by another '
                    'run. Name the checkpoint with --resume FILE.'
                )
            log(f"last_checkpoint names {named}, which is not in this run's folders.")
        elif own != named:
            self.point_at(own)

    def disown_other_files(self, hub: MessageHub) -> None:
        """Or the checkpoint hook would delete the best file of the run resumed from."""
        for key, path in list(hub.runtime_info.items()):
            if key.startswith(('best_ckpt', 'last_ckpt')) and isinstance(path, str):
                if own := self._own(path):
                    hub.update_info(key, own)
                else:
                    hub.pop_info(key)

    def _own(self, path: str) -> str | None:
        """``path`` if it is in these folders, or else its namesake that is."""
        if '://' in path or self.is_own(path):
            return path
        namesakes = (folder / Path(path).name for folder in reversed(self._folders))
        return next((str(file) for file in namesakes if file.exists()), None)


def set_aside(folders: CheckpointFolders, stamp: str, in_use: Iterable[str]) -> None:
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
    for file in filter(Path.exists, [*files, folders.work_dir / HISTORY_FILE, pointer]):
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


def check_none_lost_its_pointer(folders: CheckpointFolders) -> None:
    """Refuse a resume that would start from zero beside checkpoints."""
    saved = _not_yet_aside(folders.checkpoints())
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
    return next(n for n in names if not any((one / n).exists() for one in folders))


def _not_yet_aside(files: Iterable[Path]) -> list[Path]:
    def signature(path: Path) -> tuple[int, int] | None:
        file = path / MANIFEST_FILE if path.is_dir() else path
        return (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None

    def has_copy(file: Path) -> bool:
        copies = (home / file.name for home in file.parent.glob('before_*'))
        return signature(file) in map(signature, copies)

    return [file for file in files if signature(file) and not has_copy(file)]
