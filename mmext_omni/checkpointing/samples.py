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


def digest_of_files(dataset: object, with_labels: bool) -> str | None:
    """Hash the names and sizes of a few images; ``None`` if its rows name none.

    ``with_labels`` adds their masks, and the annotation file.
    """
    keys = (*_INPUTS, 'seg_map_path') if with_labels else _INPUTS
    files = [
        (os.path.basename(path), _size(path))
        for leaf in leaves(dataset)
        if isinstance(leaf, BaseDataset) and len(leaf)
        for row in np.linspace(0, len(leaf) - 1, _ROWS, dtype=int).tolist()
        for key, path in stored_row(leaf, row).items()
        if key in keys and isinstance(path, str)
    ]
    lists = [_size(str(getattr(leaf, 'ann_file', ''))) for leaf in leaves(dataset)]
    return (
        hashlib.sha256(repr((files, with_labels and lists)).encode()).hexdigest()
        if files
        else None
    )


def _size(path: str) -> int | None:
    with suppress(OSError):
        return os.path.getsize(path) if os.path.isfile(path) else None
    return None
