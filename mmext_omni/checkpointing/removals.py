"""Keeps old checkpoints until the new one is in place."""

from __future__ import annotations

from pathlib import Path

from mmengine.fileio import HardDiskBackend, LocalBackend

from ..errors import log
from .placing import is_latest, remove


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
