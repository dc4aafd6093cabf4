"""Writes the source's name into a batch, for ``source_key``."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

from mmengine.structures import BaseDataElement

from ..utils.errors import ConfigError


def tag_batch(batch: object, key: str, source: str | list[str]) -> object:
    """Put ``source`` under ``key``, in the batch and in each data sample's metainfo.

    Args:
        batch: A collated batch.
        key: The ``source_key``.
        source: One name, or a name for each row of a concatenated batch.
    """
    columns = list(_sample_columns(batch))
    for samples in columns:
        names = [source] * len(samples) if isinstance(source, str) else source
        for sample, name in zip(samples, names):
            sample.set_field(name, key, field_type='metainfo')
    if isinstance(batch, MutableMapping):
        if key in batch:
            raise ConfigError(
                f'source_key={key!r} would overwrite that key in the batches of '
                f'source {_first(source)!r}. Choose another.'
            )
        batch = copy.copy(batch)  # a loader may hand out the same batch again
        batch[key] = source
    elif not columns:
        raise ConfigError(
            f'source_key={key!r} has no place in the batches of source '
            f'{_first(source)!r}: a {type(batch).__name__} without data samples. Use '
            'dict samples, or call current_source() in the model.'
        )
    return batch


def _first(source: str | list[str]) -> str:
    return source if isinstance(source, str) else source[0]


def _sample_columns(data: object) -> Iterator[Sequence[BaseDataElement]]:
    """Yield each list of data samples in ``data``."""
    if isinstance(data, Mapping):
        data = list(data.values())
    elif not isinstance(data, (list, tuple)) or not data:
        return
    elif all(isinstance(item, BaseDataElement) for item in data):
        yield data
        return
    for item in data:
        yield from _sample_columns(item)
