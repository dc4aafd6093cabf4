"""Keeps a second job out of a work dir."""

from __future__ import annotations

import errno
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ..errors import ConfigError, log


class WorkDirLock:
    """Held by this process from now until ``release``.

    It is a POSIX lock, which ends with its process, and which no worker inherits.
    """

    def __init__(self, work_dir: str) -> None:
        self._path = Path(work_dir, '.lock')
        self._file: TextIO = self._path.open('a+')
        self._file.seek(0)
        try:
            if os.name == 'posix':
                os.lockf(self._file.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                with self._file:
                    raise ConfigError(
                        f'another job ({self._file.read()}) is training in {work_dir}. '
                        'Wait until it has ended, or choose another work dir.'
                    ) from None
            log(f'Cannot lock {work_dir} ({error}). Start no second job in it.')
        self._file.truncate(0)
        self._file.write(f'process {os.getpid()} on {socket.gethostname()}')
        self._file.flush()

    def release(self) -> None:
        """Let another job in."""
        with self._file, suppress(OSError):
            self._path.unlink()
