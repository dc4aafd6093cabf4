"""Tells a dataset from another of its size, wherever its folder is."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

import numpy as np
from mmengine.dataset import BaseDataset

from ..compat.rows import stored_row
from ..toolboxes.common.datasets import leaves

_ROWS = 32
#: The keys under which the toolboxes' rows name their input.
_INPUTS = ('img_path', 'filename', 'frame_dir')


def digest_of_files(dataset: object) -> str | None:
    """Hash the names and sizes of a few images; ``None`` if its rows name none."""
    files = [
        (os.path.basename(path), _size(path))
        for leaf in leaves(dataset)
        if isinstance(leaf, BaseDataset) and len(leaf)
        for row in np.linspace(0, len(leaf) - 1, _ROWS, dtype=int).tolist()
        for key, path in stored_row(leaf, row).items()
        if key in _INPUTS and isinstance(path, str)
    ]
    return hashlib.sha256(repr(files).encode()).hexdigest() if files else None


def _size(path: str) -> int | None:
    with suppress(OSError):
        return os.path.getsize(path) if os.path.isfile(path) else None
    return None
