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


def field_digests(batch: object) -> dict[str, bytes]:
    """One for each field, by its dotted path, over all samples that have it."""
    digests = defaultdict[str, hashlib.blake2b](hashlib.blake2b)
    for path, value in _values(batch, ()):
        digests['.'.join(path)].update(value + b'\0')
    return {path: digest.digest() for path, digest in digests.items()}


def _values(
    data: object, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], bytes]]:
    if isinstance(data, BaseDataElement):
        data = dict(sorted(data.all_items()))
    if is_dataclass(data):
        data = {field.name: getattr(data, field.name) for field in fields(data)}
    if isinstance(data, Tensor):
        dense = data.detach().to_dense().cpu().flatten().contiguous()
        data = dense.view(torch.uint8).numpy()
    if isinstance(data, Mapping):
        for key, item in data.items():
            yield from _values(item, (*path, str(key)))
    elif isinstance(data, (list, tuple)):
        # A list of one kind is the samples. Any other, and a tuple, is their fields.
        is_samples = isinstance(data, list) and len(set(map(_kind, data))) == 1
        for number, item in enumerate(data):
            yield from _values(item, path if is_samples else (*path, str(number)))
    elif isinstance(data, np.ndarray) and not data.dtype.hasobject:
        yield path, data.tobytes()
    else:
        yield path, pickle.dumps(data)


def _kind(item: object) -> object:
    return (item.dtype, item.ndim) if isinstance(item, Tensor) else type(item)
