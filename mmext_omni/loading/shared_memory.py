"""Limits and explains the use of ``/dev/shm``, through which workers send batches."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from functools import cache

from ..utils.errors import add_note, log

FOLDER = '/dev/shm'
#: One process may fill this fraction of the folder with batches that it reads further
#: ahead than it must.
_SPARE_FRACTION = 1 / 16
#: A process may hold this many files open for such batches, of the usual limit of
#: 1,024.
_SPARE_FILES = 256
_ADVICE = (
    "Give it more room (Docker's --shm-size, or a memory volume in Kubernetes), or "
    'lower num_workers or prefetch_factor.'
)


@cache
def has_folder() -> bool:
    """Return whether this system has a writable ``FOLDER``, as Linux does."""
    return os.access(FOLDER, os.W_OK)


@cache
def spare_bytes() -> int:
    """Return how many bytes may be read ahead, beyond what ``prefetch_factor`` asks."""
    size = shutil.disk_usage(FOLDER).total if has_folder() else 0
    return int(size * _SPARE_FRACTION) or sys.maxsize  # an unlimited folder has size 0


def shm_fraction_of(size: int, files: int) -> float:
    """Return the fraction of the spare bytes or open files that a batch takes."""
    return max(size / spare_bytes(), files / _SPARE_FILES)


@cache
def warn_that_it_is_full() -> None:
    """Say, once, why loading has become slower."""
    slower = 'so batches take a slower way from the workers'
    log(f'{FOLDER} is full, {slower}. {_ADVICE}', logging.ERROR)  # from any rank


def explain_lack_of_room(error: Exception) -> None:
    """Add the cause and the cure to an error of torch's about shared memory."""
    text = f'{error} {error.__cause__}'  # torch wraps a death that it learns of late
    if 'Bus error' in text or ('No space left' in text and '</torch_' in text):
        add_note(error, f'{FOLDER} seems to be full. {_ADVICE}')
