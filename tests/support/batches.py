"""Describes a batch, so that two can be compared."""

import numpy as np
import torch
from mmengine.structures import BaseDataElement


def facts(value):
    """All that a model could tell about it."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        strides = None if value.is_sparse else value.stride()
        flags = value.dtype, value.requires_grad, getattr(value, 'mark', None)
        return kind, value.shape, strides, flags, value.to_dense().tolist()
    if isinstance(value, np.ndarray):
        flags = value.flags.writeable, value.flags.c_contiguous, value.flags.fnc
        return kind, value.shape, value.dtype, flags, value.tolist()
    if isinstance(value, BaseDataElement):
        return kind, value.metainfo, facts(dict(sorted(value.items())))
    if isinstance(value, dict):
        return kind, list(value), facts(list(value.values()))
    return kind, list(map(facts, value)) if isinstance(value, (list, tuple)) else value
