"""The settings through which metrics and hooks read the truth, and write results."""

from __future__ import annotations

import math
import re
from typing import Any

from ...compat.ancestry import is_a, owner_of

#: The attributes in which a metric has the folder, or the file, that it writes.
OUTPUT_FOLDERS = ('output_dir', 'csv_dir', 'save_dir')
OUTPUT_FILES = ('outfile_prefix', 'out_file_path', 'outfile_path', 'file_path')
#: The one that mmseg's test script sets for ``--out``.
SET_BY_SCRIPT = 'output_dir'
_HELD_TRUTH = ('ann_file', '_coco_api', '_lvis_api', 'coco')
_PRECISIONS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
_RECALLS = ('AR@100', 'AR@300', 'AR@1000', 'AR_s@1000', 'AR_m@1000', 'AR_l@1000')
_PICTURE_FOLDERS = {
    'mmdet.DetVisualizationHook': 'test_out_dir',
    'mmdet.TrackVisualizationHook': 'test_out_dir',
    'mmpose.PoseVisualizationHook': 'out_dir',
    'mmpose.BadCaseAnalysisHook': 'out_dir',
    'mmpretrain.VisualizationHook': 'out_dir',
}


def names_annotations(key: str) -> bool:
    """Whether a metric's setting of this name says where the truth is."""
    return bool(re.search(r'(^|_)(ann\w*|gt|seg_prefix)(_|$)', key))


def holds_annotations(metric: object) -> bool:
    """Whether a built metric has been given the truth."""
    return any(getattr(metric, key, None) for key in _HELD_TRUTH)


def known_keys(metric: Any) -> list[str]:
    """List the keys of mmdet's ``CocoMetric``, and none of any other metric.

    It reports nothing for a model that detects nothing, so it cannot be tried.
    """
    if owner_of(type(metric), 'compute_metrics') != 'mmdet.CocoMetric':
        return []
    keys = []
    for kind in metric.metrics:
        if kind == 'proposal_fast':
            keys += [f'AR@{count}' for count in metric.proposal_nums]
        elif kind == 'proposal':
            keys += metric.metric_items or _RECALLS
        else:
            keys += [f'{kind}_{item}' for item in metric.metric_items or _PRECISIONS]
            if metric.classwise:
                keys += [f'{name}_precision' for name in metric.dataset_meta['classes']]
    return keys


def scores_detections(key: str) -> bool:
    """Whether it is an average precision or recall."""
    return bool(re.search(r'(?<![A-Za-z])m?A[PR]', key))


def is_no_score(key: str, value: float) -> bool:
    """Return whether COCO says by it that a set has no objects of a size or a class."""
    if is_per_class(key):
        return math.isnan(value)
    return value == -1 and scores_detections(key)


def is_per_class(key: str) -> bool:
    """Return whether it is the average precision of one class."""
    return key.endswith('_precision')


def picture_folder(hook: object) -> str | None:
    """The attribute in which a hook has the folder of ``--show-dir``."""
    return next((v for k, v in _PICTURE_FOLDERS.items() if is_a(hook, k)), None)
