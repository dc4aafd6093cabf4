"""Keeps a second job out of a work dir."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from multiprocessing.util import register_after_fork
from pathlib import Path
from typing import TextIO

from ..utils.errors import ConfigError, log

if os.name == 'posix':
    import fcntl
_LOCK_FILE = '.lock'
#: The lock files that this process has open.
_open_locks: dict[Path, TextIO] = {}


class WorkDirLock:
    """A lock on a work dir, held from construction until ``release`` or exit.

    It uses ``flock``, since a ``lockf`` lock is lost as soon as a hook copies the work
    dir.
    """

    def __init__(self, work_dir: str) -> None:
        self._path = path = Path(work_dir, _LOCK_FILE).resolve()
        if stale_file := _open_locks.pop(path, None):  # left by a failed stock loop
            stale_file.close()
        self._file = file = path.open('a+')
        try:
            _lock(file, work_dir)
        except OSError as error:
            log(f'Cannot lock {work_dir} ({error}). Start no second job in it.')
        _open_locks[path] = file
        # A worker that outlived a killed job would otherwise block its restart.
        register_after_fork(file, type(file).close)
        file.truncate(0)
        file.write(f'process {os.getpid()} on {socket.gethostname()}')
        file.flush()

    def release(self) -> None:
        """Release the lock, and delete its file."""
        if not self._file.closed:
            with _open_locks.pop(self._path), suppress(OSError):
                self._path.unlink()


def check_not_in_use(work_dir: str) -> None:
    """Refuse a work dir that another job has locked.

    Call it early, before a Runner writes its config there.
    """
    if (path := Path(work_dir, _LOCK_FILE).resolve()) not in _open_locks:
        with suppress(OSError), path.open() as file:
            _lock(file, work_dir, shared=True)


def _lock(file: TextIO, work_dir: str, shared: bool = False) -> None:
    try:
        if os.name == 'posix':
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        with file:
            file.seek(0)
            raise ConfigError(
                f'another job ({file.read()}) is training in {work_dir}. Wait until '
                'it has ended, or choose another work dir.'
            ) from None
