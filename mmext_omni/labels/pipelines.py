"""Refuses a pipeline that would bring a dataset's old numbers back into its samples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from mmengine.structures import BaseDataElement
from mmengine.utils import apply_to

from ..compat.ancestry import is_stock
from ..toolboxes.common.pipelines import transforms_of
from ..toolboxes.common.rows import labels_in
from ..utils.errors import ConfigError
from ..utils.seeding import preserve_generators
from ..utils.settings import get_setting, to_builtin, type_name
from .class_list import ClassList
from .matching import LeafMap

_ROWS_TRIED = 8


def check_labels_come_from_rows(dataset: Any) -> None:
    """Refuse custom transforms that make labels which the renumbered rows lack.

    The pipeline is tried on a few rows.
    """
    custom = [type_name(t) for t in transforms_of(dataset) if not is_stock(type(t))]
    if not custom:
        return
    row_labels: set[int] = set()  # of all rows so far, since a transform may mix them
    for row in np.linspace(0, len(dataset) - 1, _ROWS_TRIED, dtype=int):
        row_labels.update(labels_in(dataset.get_data_info(int(row))))
        if set(_labels_of_sample(dataset, int(row))) - row_labels:
            raise ConfigError(
                'its pipeline makes labels that its rows do not have, in '
                f'{" or ".join(custom)}, and those cannot be mapped. Let '
                'load_data_list give the labels, or number them as the model does and '
                "say labels='own'."
            )


def _labels_of_sample(dataset: Any, row: int) -> list[int]:
    try:
        with preserve_generators():
            sample = dataset.prepare_data(row)
    except Exception:  # a bad row is the loader's to report
        return []
    found: list[Any] = []

    def note(element: BaseDataElement) -> None:
        found.append(element.get('gt_label'))
        found.append(get_setting(element.get('gt_instances'), 'labels'))

    apply_to(sample, lambda item: isinstance(item, BaseDataElement), note)
    labels = (
        label
        for values in found
        if values is not None
        for label in np.ravel(to_builtin(values)).tolist()
    )
    return [label for label in labels if isinstance(label, int) and label >= 0]


def check_fill_values(dataset: object, leaf_map: LeafMap, classes: ClassList) -> None:
    """Refuse a value for padding masks that has become another class of the model."""
    main_table = classes.renumbering(classes.main, classes.main_renames).table
    tables = leaf_map.renumbering.table, main_table
    for step, key, value in _fill_values(dataset):
        if value == classes.void or value not in range(len(classes.names)):
            continue
        stays = any(table[value : value + 1] == (value,) for table in tables)
        if value in leaf_map.voids or not stays:
            raise ConfigError(
                f'{type_name(step)} in its pipeline has {key}={value}, which is the '
                f"model's class {classes.names[value]!r}. For void, give it "
                f'{classes.void}.'
            )


def _fill_values(dataset: object) -> Iterator[tuple[object, str, Any]]:
    for step in transforms_of(dataset):
        pad = getattr(step, 'pad_val', None)
        values = dict(seg_pad_val=getattr(step, 'seg_pad_val', None))
        values["pad_val['seg']"] = pad.get('seg') if isinstance(pad, dict) else None
        for key, value in values.items():
            if is_stock(type(step)) and isinstance(value, int):
                yield step, key, value
