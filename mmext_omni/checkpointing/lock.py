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
_NAME = '.lock'
#: The lock files that this process has open.
_held: dict[Path, TextIO] = {}


class WorkDirLock:
    """Held by this process from now until ``release``, or until it ends.

    Not ``lockf``, which is lost as soon as a hook copies the work dir.
    """

    def __init__(self, work_dir: str) -> None:
        self._path = path = Path(work_dir, _NAME).resolve()
        if former := _held.pop(path, None):  # of a stock loop that failed
            former.close()
        self._file = file = path.open('a+')
        try:
            _lock(file, work_dir)
        except OSError as error:
            log(f'Cannot lock {work_dir} ({error}). Start no second job in it.')
        _held[path] = file
        # A worker that outlived a killed job would otherwise block its restart.
        register_after_fork(file, type(file).close)
        file.truncate(0)
        file.write(f'process {os.getpid()} on {socket.gethostname()}')
        file.flush()

    def release(self) -> None:
        """Let another job in."""
        if not self._file.closed:
            with _held.pop(self._path), suppress(OSError):
                self._path.unlink()


def check_not_in_use(work_dir: str) -> None:
    """Refuse at once, before a Runner has written its config there."""
    if (path := Path(work_dir, _NAME).resolve()) not in _held:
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
