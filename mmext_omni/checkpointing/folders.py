"""The folders that hold a run's checkpoints, and what in them is the run's own."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mmengine.logging import MessageHub

from ..errors import CheckpointError, ConfigError, log
from ..files import commit, replacing
from ..settings import setting
from .placing import DRAFT, NEXT_POINTER, POINTER, is_in_place


class Folders:
    """The work dir, and each ``out_dir`` on a file system.

    Args:
        work_dir: The run's.
        savers: Its checkpoint hooks, before training, or their configs.
    """

    def __init__(self, work_dir: str, savers: Iterable[object]) -> None:
        self._work_dir = home = Path(os.path.abspath(work_dir))
        self._folders, self._names = [home], [r'(epoch|iter)_\d+\.pth']
        for saver in savers:
            out_dir = str(setting(saver, 'out_dir') or home)
            if '://' not in out_dir and out_dir != str(home):
                self._folders.append(Path(os.path.abspath(out_dir), home.name))
            if template := setting(saver, 'filename_tmpl'):
                literals = re.split(r'\{.*?\}', template)
                self._names.append(r'\d+'.join(map(re.escape, literals)))

    def has_latest_checkpoint(self) -> bool:
        """Whether a resume will find a ``last_checkpoint``."""
        return (self._work_dir / POINTER).exists() or self._lacks_only_pointer()

    def finish_interrupted_save(self) -> None:
        """Move ``last_checkpoint`` on, if a kill came between it and its file."""
        pointer = self._work_dir / NEXT_POINTER
        if self._lacks_only_pointer():
            commit(pointer, self._work_dir / POINTER)
        pointer.unlink(missing_ok=True)

    def _lacks_only_pointer(self) -> bool:
        pointer = self._work_dir / NEXT_POINTER
        if not pointer.exists():
            return False
        named = pointer.read_text()  # a kill may have left it empty
        saved = Path(self._own(named) or named)
        drafts = (folder / DRAFT for folder in (*self._folders, saved.parent))
        return is_in_place(saved) and not any(draft.exists() for draft in drafts)

    def start_afresh(self) -> None:
        """For a resume that finds no ``last_checkpoint``. It must cost no file."""
        self._refuse_other_checkpoints()
        # A run that was killed before its first regular save may have left these.
        for file in (one for folder in self._folders for one in folder.glob('best_*')):
            if re.fullmatch(r'.+_(epoch|iter)_\d+\.pth', file.name):
                with suppress(FileNotFoundError):  # another rank was first
                    stamp = time.strftime(
                        '%Y%m%d_%H%M%S', time.localtime(file.stat().st_mtime)
                    )
                    kept = file.rename(file.with_suffix(f'.from_{stamp}.pth'))
                    log(
                        f'Kept {file.name} as {kept}. To go on from it, resume by name.'
                    )

    def _refuse_other_checkpoints(self) -> None:
        """Refuse to start from zero beside checkpoints that have lost their pointer."""
        for folder in self._folders:
            files = (file.name for file in folder.glob('*'))
            if saved := list(
                filter(re.compile('|'.join(self._names)).fullmatch, files)
            ):
                newest = max(saved, key=lambda name: (len(name), name))
                raise CheckpointError(
                    f'{folder} holds checkpoints, such as {newest}, but the work dir '
                    'has no last_checkpoint to say which is the latest. Name one with '
                    '--resume FILE, or start afresh without --resume.'
                )

    def point_at_own_file(self) -> None:
        """``last_checkpoint`` holds a whole path, which a copied folder keeps."""
        pointer = self._work_dir / POINTER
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
            with replacing(pointer) as draft:
                draft.write_text(own)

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
        parent = Path(path).parent.resolve()
        if '://' in path or parent in (folder.resolve() for folder in self._folders):
            return path
        namesakes = (folder / Path(path).name for folder in reversed(self._folders))
        return next((str(file) for file in namesakes if file.exists()), None)
