"""The settings through which metrics and hooks read the truth, and write results."""

from __future__ import annotations

import math
import re

from ...compat.ancestry import is_a

#: The attributes in which a metric has the folder, or the file, that it writes.
OUTPUT_FOLDERS = ('output_dir', 'csv_dir', 'save_dir')
OUTPUT_FILES = ('outfile_prefix', 'out_file_path', 'outfile_path', 'file_path')
#: The one that mmseg's test script sets for ``--out``.
SET_BY_SCRIPT = 'output_dir'
_HELD_TRUTH = ('ann_file', '_coco_api', '_lvis_api', 'coco')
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
