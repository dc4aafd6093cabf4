"""Renumbers the labels in a dataset's rows, before its filters and its pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from ...utils.settings import Settings, to_builtin
from .renumbering import DROPPED, Renumbering, refuse_unknown_fields

Row = dict[str, Any]
_ROWS_READ = 200
#: The keys of a whole image's label or labels: mmpretrain's, and mmaction2's.
_IMAGE_LABELS = ('gt_label', 'label')
#: The keys of a row's lists of dicts, and the key of the label in each dict.
PARTS = dict(instances='bbox_label', segments_info='category')
_KNOWN = (*_IMAGE_LABELS, *PARTS, 'gt_label_difficult', 'image_level_labels')


def has_label_fields(row: Settings) -> bool:
    """Return whether a row of a dataset of unknown type has labels in a known form."""
    if row.get('seg_map_path') and 'segments_info' not in row:
        return False  # its mask has labels too
    labels = (to_builtin(row.get(key)) for key in _IMAGE_LABELS)
    return 'instances' in row or any(map(_is_labels, labels))


def _is_labels(value: object) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(isinstance(item, Integral) for item in items)


def labels_in(row: Settings) -> list[int]:
    """List the labels of a row and of its parts."""
    of_image = (np.ravel(row[key]).tolist() for key in _IMAGE_LABELS if key in row)
    parts = (part[name] for key, name in PARTS.items() for part in row.get(key, ()))
    return [*(label for labels in of_image for label in labels), *parts]


def has_masks(dataset: object) -> bool | None:
    """Return whether some rows' objects have masks; ``None`` if they show no object."""
    if not isinstance(dataset, BaseDataset):
        return None
    rows = {*np.linspace(0, len(dataset) - 1, _ROWS_READ, dtype=int).tolist()}
    infos = (type(dataset).get_data_info(dataset, row) for row in rows)
    found = ['mask' in one for info in infos for one in info.get('instances', ())]
    return any(found) if found else None


def renumber_rows(
    rows: Sequence[Row], renumbering: Renumbering, keeps_negatives: bool
) -> list[Row]:
    """Return the rows with new labels, less those whose image labels are all dropped.

    Args:
        rows: The dataset's rows, which are not changed.
        renumbering: The new labels.
        keeps_negatives: Keep such rows after all, with an empty list of labels.
    """
    if not renumbering.keeps_numbers:
        _refuse_unknown_fields(rows)
    result = []
    for row in rows:
        new = {**row, **changed_annotations(row, renumbering)}
        lost_all = False
        for key in _IMAGE_LABELS:
            labels = to_builtin(row.get(key))
            if labels is not None:
                new[key] = _image_labels(labels, renumbering)
                lost_all = new[key] is None or (bool(labels) and new[key] == [])
        if keeps_negatives or not lost_all:
            result.append(new)
    return result


def changed_annotations(row: Settings, renumbering: Renumbering) -> Row:
    """Return new values for the fields that a pipeline may copy into a data sample."""
    new: Row = {}
    for key, label_key in PARTS.items():
        if key in row:
            pairs = ((part, renumbering.of(part[label_key])) for part in row[key])
            new[key] = [
                {**p, label_key: label} for p, label in pairs if label != DROPPED
            ]
    if row.get('gt_label_difficult') is not None:
        difficult = to_builtin(row['gt_label_difficult'])
        new['gt_label_difficult'] = _image_labels(list(difficult), renumbering)
    if 'image_level_labels' in row:  # of Open Images, each with a confidence
        labels = np.array(renumbering.table)[row['image_level_labels']]
        new['image_level_labels'] = labels[labels != DROPPED]
        if 'confidences' in row:
            new['confidences'] = row['confidences'][labels != DROPPED]
    if isinstance(row.get('text'), (list, tuple)):  # a prompt for each label, as GLIP's
        new['text'] = renumbering.things
    if 'stuff_text' in row:
        new['stuff_text'] = renumbering.names[len(renumbering.things) :]
    if 'gt_score' in row:
        scores = np.zeros(len(renumbering.names) + 1, np.float32)  # DROPPED is the last
        np.add.at(scores, list(renumbering.table), row['gt_score'])
        new['gt_score'] = scores[:-1].clip(max=1)
    return new


def _image_labels(labels: Any, renumbering: Renumbering) -> int | list[int] | None:
    """Renumber one label, or a list. A negative one means unlabelled, and stays."""
    if isinstance(labels, (list, tuple)):
        new = (_image_labels(label, renumbering) for label in labels)
        return list(dict.fromkeys(label for label in new if isinstance(label, int)))
    if labels < 0:
        return labels
    return None if renumbering.of(labels) == DROPPED else renumbering.of(labels)


def _refuse_unknown_fields(rows: Sequence[Row]) -> None:
    """Check one value of each key, in the rows and in their instances."""
    fields: Row = {}
    for row in rows:
        fields.update(row)
        for key in PARTS:
            fields.update(next(iter(row.get(key, ())), {}))
    refuse_unknown_fields(fields.items(), (*_KNOWN, *PARTS.values()))
