"""Samplers that can be read without moving those that training reads."""

from __future__ import annotations

import copy
import io
from typing import Any

from mmengine.dataset import InfiniteSampler

from .source import Source, row_sampler


def spare_loader(source: Source) -> Any:
    """The parts of ``source`` with other samplers; ``None`` if there can be none."""
    loaders = source.loader, source.afresh(source.seed).loader
    rows, spare = (row_sampler(getattr(one, 'batch_sampler', None)) for one in loaders)
    attributes = getattr(rows, '__dict__', {})
    if spare is not rows:  # built from the config, so without what hooks have set
        plain = {
            k: v for k, v in attributes.items() if isinstance(v, (int, float, str))
        }
        getattr(spare, '__dict__', {}).update(plain)
        return loaders[1]
    files = [value for value in attributes.values() if isinstance(value, io.IOBase)]
    shared = {id(part): part for part in (source.dataset, *files)}
    if type(rows) is InfiniteSampler:  # holds a generator
        shared[id(rows)] = InfiniteSampler(rows.dataset, rows.shuffle, rows.seed)
    twin = copy.copy(source.loader)
    try:
        for key in vars(twin).keys() & {'sampler', 'batch_sampler'}:
            vars(twin)[key] = copy.deepcopy(getattr(twin, key), shared)
    except TypeError:  # it holds a running generator, or a lock
        return None
    return twin
