"""Finds a dataset's labels without loading a sample."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from mmengine.dataset import ConcatDataset as MMConcatDataset
from torch.utils.data import ConcatDataset, Subset

from ..utils.errors import ConfigError
from ..utils.settings import to_builtin

_INFO_KEYS = ('gt_label', 'label')


def find_classes(dataset: Sized, labels: Iterable[object] | None = None) -> np.ndarray:
    """Return each row's class, numbered from 0 without gaps."""
    values = _as_builtins(_find_labels(dataset) if labels is None else labels)
    if len(values) != len(dataset):
        raise ConfigError(
            f'found {len(values)} labels for the {len(dataset)} rows of '
            f'{type(dataset).__name__}. Give one label for each row.'
        )
    for row, label in enumerate(values):
        if isinstance(label, list) and len(label) == 1:
            label = values[row] = label[0]
        if not isinstance(label, (int, float, str)):
            raise ConfigError(
                f'the label of row {row} is {label!r}. Sampling by class needs one '
                'number or name for each row.'
            )
    return np.unique(values, return_inverse=True)[1]


def _as_builtins(labels: Iterable[object]) -> list[Any]:
    return list(map(to_builtin, to_builtin(labels)))


def _find_labels(dataset: Any) -> Any:
    if hasattr(dataset, 'get_gt_labels'):
        return dataset.get_gt_labels()
    for name in ('labels', 'targets'):
        if getattr(dataset, name, None) is not None:
            return getattr(dataset, name)
    if isinstance(dataset, Subset):
        labels = _as_builtins(_find_labels(dataset.dataset))
        return [labels[row] for row in dataset.indices]
    if isinstance(dataset, (ConcatDataset, MMConcatDataset)):
        parts = (_as_builtins(_find_labels(part)) for part in dataset.datasets)
        return [label for part in parts for label in part]
    if hasattr(dataset, 'get_data_info'):
        first = dataset.get_data_info(0)
        for key in _INFO_KEYS:
            if key in first:
                rows = range(len(dataset))
                return [dataset.get_data_info(row).get(key) for row in rows]
    raise ConfigError(
        f'found no labels on {type(dataset).__name__}. Give it get_gt_labels(), '
        f'labels, targets, or get_data_info() with one of the keys {_INFO_KEYS}.'
    )
