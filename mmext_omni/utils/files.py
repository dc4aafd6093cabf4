"""Writes files atomically, so that a kill or a full disk leaves a whole version."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and then rename it to ``target``."""
    draft = target.with_name(f'.{target.name}.partial')
    try:
        yield draft
        flush(draft)
        commit(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def commit(draft: Path, target: Path) -> None:
    """Rename ``draft`` to ``target``, so that the rename survives a power failure."""
    os.replace(draft, target)
    if os.name == 'posix':
        with suppress(OSError):  # some network file systems cannot flush a folder
            flush(target.parent)


def flush(path: Path) -> None:
    """Wait until ``path`` is on the disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def safe_name(text: str) -> str:
    """Turn ``text`` into a file name that cannot lead into another folder."""
    return re.sub(r'[^\w.-]+', '_', text).lstrip('.')[-150:]
