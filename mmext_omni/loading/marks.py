"""Tells which files a batch holds, and whether two batches are the same."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence

from mmengine.structures import BaseDataElement
from torch import Tensor

from ..mixing.combine import Step
from ..toolboxes.common.datasets import INPUT_KEYS, file_of_row

_VALUES_MARKED = 4096


def files_of(batch: object, rows: Sequence[tuple[object, object]] = ()) -> list[str]:
    """List the files that a batch's data samples name, or else those of its rows.

    Args:
        batch: A batch or a sample.
        rows: The dataset and the index of each sample, if those are known.
    """
    return _named_in(batch) or [f for row in rows if (f := file_of_row(*row))]


def _named_in(value: object) -> list[str]:
    if isinstance(value, BaseDataElement):
        paths = (value.get(key) for key in INPUT_KEYS)
        return [os.fspath(p) for p in paths if isinstance(p, (str, os.PathLike))][:1]
    items = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(items, (list, tuple)):
        return []
    return [path for item in items for path in _named_in(item)]


def mark_of(step: Step) -> tuple[int, int]:
    """Return a checksum of a step's rows and files, and one of some of its inputs."""
    rows = [list(map(str, rows or ())) for rows in step.rows]
    names = repr((rows, list(map(os.path.basename, _named_in(step.batches)))))
    values = b''
    if (tensor := _first_tensor(step.batches)) is not None:
        some = tensor.detach().flatten()[:: tensor.numel() // _VALUES_MARKED + 1]
        values = some.float().cpu().numpy().tobytes()
    return zlib.crc32(names.encode()), zlib.crc32(values)


def _first_tensor(value: object) -> Tensor | None:
    if isinstance(value, Mapping):
        value = value['inputs'] if 'inputs' in value else list(value.values())
        return _first_tensor(value)
    if isinstance(value, (list, tuple)):
        return next((t for t in map(_first_tensor, value) if t is not None), None)
    if isinstance(value, Tensor) and not (value.is_sparse or value.is_meta):
        return value
    return None
