"""What is known of the folder through which workers hand over their batches."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from functools import cache

from ..utils.errors import add_note, log

FOLDER = '/dev/shm'
#: Of the folder, one process may fill this part with batches that it need not read.
_SPARE_PART = 1 / 16
#: And it may hold so many files open for them, of the usual limit of 1,024.
_SPARE_FILES = 256
_CURE = (
    "Give it more room (Docker's --shm-size, or a memory volume in Kubernetes), or "
    'lower num_workers or prefetch_factor.'
)


@cache
def has_folder() -> bool:
    """Whether this system has it, as Linux does."""
    return os.access(FOLDER, os.W_OK)


@cache
def spare_bytes() -> int:
    """How much may be read ahead, beyond what ``prefetch_factor`` asks for."""
    size = shutil.disk_usage(FOLDER).total if has_folder() else 0
    return int(size * _SPARE_PART) or sys.maxsize  # one without a limit has size 0


def shm_fraction_of(size: int, files: int) -> float:
    """The part of what can be spared that so many bytes, or open files, take."""
    return max(size / spare_bytes(), files / _SPARE_FILES)


@cache
def warn_that_it_is_full() -> None:
    """Say, once, why loading has become slower."""
    slower = 'so batches take a slower way from the workers'
    log(f'{FOLDER} is full, {slower}. {_CURE}', logging.ERROR)  # from any rank


def explain_lack_of_room(error: Exception) -> None:
    """Add the cause and the cure to an error of torch's about shared memory."""
    text = f'{error} {error.__cause__}'  # torch wraps a death that it learns of late
    if 'Bus error' in text or ('No space left' in text and '</torch_' in text):
        add_note(error, f'{FOLDER} seems to be full. {_CURE}')
