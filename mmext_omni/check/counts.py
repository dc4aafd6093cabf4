"""Counts how much of each class a source or a set holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..labels.masks import MaskRenumbering
from ..labels.naming import RENUMBERED
from ..sources.source import IndexedSource
from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.rows import labels_in
from .datasets import Budget, Part, row_of
from .pictures import labels_of

_UNITS = dict(boxes='objects', pixels='pixels', keypoints='keypoints')


@dataclass
class Counts:
    """How often each label occurs in ``read`` of a dataset's ``rows``."""

    unit: str
    by_label: Counter[int] = field(default_factory=Counter)
    read: int = 0
    rows: int = 0

    @property
    def is_whole(self) -> bool:
        """Whether every row was counted."""
        return self.read == self.rows > 0


def walks_of(part: Part) -> list[tuple[int, Callable[[int], Any]]]:
    """Return the size of each dataset in ``part``, and what counts one of its rows."""
    if part.class_map is None or not isinstance(part.source, IndexedSource):
        return []
    datasets = leaves(part.source.dataset)
    if not any(getattr(dataset, RENUMBERED, False) for dataset in datasets):
        return [(len(part.source.dataset), partial(_in_sample, part))]
    return [(len(dataset), partial(_in_row, dataset)) for dataset in datasets]


def count_labels(part: Part, budget: Budget) -> Counts:
    """Count the labels in as many rows as ``budget`` allows, before augmentation."""
    leaves = part.class_map.labelled if part.class_map else []
    target = leaves[0].naming.target if leaves else None
    counts = Counts(_UNITS.get(target or '', 'images'))
    for size, count in walks_of(part):
        counts.rows += size
        for row in budget.rows(size):
            with suppress(Exception):  # a broken row is listed where samples are read
                counts.by_label.update(count(row))
                counts.read += 1
    return counts


def _in_row(dataset: Any, row: int) -> Any:
    if isinstance(masks := vars(dataset).get('prepare_data'), MaskRenumbering):
        return _in_mask(masks.mask_of(row))
    info = row_of(dataset, row)
    if 'keypoints_visible' in info:
        shown = np.asarray(info['keypoints_visible']) > 0
        return dict(enumerate(shown.reshape(len(shown), -1).sum(0).tolist()))
    return labels_in(info)


def _in_sample(part: Part, row: int) -> Any:
    sample: Any = part.source.dataset[row]
    renumber = part.eval_set.for_model if part.eval_set else part.source.labels
    sample = renumber(sample) if renumber else sample
    data = sample['data_samples']
    return _in_mask(data.gt_sem_seg.data) if 'gt_sem_seg' in data else labels_of(data)


def _in_mask(mask: Any) -> dict[int, int]:
    pixels = np.asarray(mask).ravel()
    return dict(enumerate(np.bincount(pixels[pixels >= 0]).tolist()))
