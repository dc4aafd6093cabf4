"""Fingerprints of batches, which are the same in every process."""

from __future__ import annotations

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import numpy as np
import torch
from mmengine.structures import BaseDataElement
from torch import Tensor


def row_digests(batch: object) -> dict[str, tuple[bytes, ...]]:
    """Return a digest of each row of each field, by the field's dotted path."""
    digests = defaultdict[str, list[bytes]](list)
    for path, value in _values(batch, ()):
        digests['.'.join(path)].append(hashlib.blake2b(value, digest_size=8).digest())
    return {path: tuple(rows) for path, rows in digests.items()}


def _values(
    data: object, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], bytes]]:
    if isinstance(data, BaseDataElement):
        data = dict(sorted(data.all_items()))
    if is_dataclass(data):
        data = {field.name: getattr(data, field.name) for field in fields(data)}
    if isinstance(data, Tensor):
        dense = torch.atleast_2d(data.detach().to_dense().cpu().unsqueeze(-1))
        data = (
            dense.flatten().clone().view(torch.uint8).numpy().reshape(len(dense), -1)
            if dense.numel()
            else b''
        )
    if isinstance(data, Mapping):
        for key, item in data.items():
            yield from _values(item, (*path, str(key)))
    elif isinstance(data, (list, tuple)):
        # A list of one kind is the samples. Any other, and a tuple, is their fields.
        is_samples = isinstance(data, list) and len(set(map(_kind, data))) == 1
        for number, item in enumerate(data):
            yield from _values(item, path if is_samples else (*path, str(number)))
    elif isinstance(data, np.ndarray) and not data.dtype.hasobject:
        yield from ((path, row.tobytes()) for row in np.atleast_1d(data))
    else:
        yield path, pickle.dumps(data)


def _kind(item: object) -> object:
    return (item.dtype, item.ndim) if isinstance(item, Tensor) else type(item)
