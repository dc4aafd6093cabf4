"""What is known of the OpenMMLab toolboxes. None of them is imported.

Each has a package of tables, by ``'package.Class'``. A row also serves subclasses.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from ..compat.ancestry import ancestors
from ..settings import Settings
from .common.formats import DatasetFormat
from .common.metainfo import ClassMetainfo
from .common.scoring import MetricRules
from .mmaction import datasets as action_datasets
from .mmaction import metrics as action_metrics
from .mmdet import datasets as det_datasets
from .mmdet import heads as det_heads
from .mmdet import metrics as det_metrics
from .mmpose import datasets as pose_datasets
from .mmpose import heads as pose_heads
from .mmpose import metrics as pose_metrics
from .mmpose.metainfo import KeypointMetainfo
from .mmpretrain import datasets as pretrain_datasets
from .mmpretrain import heads as pretrain_heads
from .mmpretrain import metrics as pretrain_metrics
from .mmseg import datasets as seg_datasets
from .mmseg import heads as seg_heads
from .mmseg import metrics as seg_metrics

Row = TypeVar('Row')

_FORMATS: dict[str, DatasetFormat] = {
    **action_datasets.FORMATS,
    **det_datasets.FORMATS,
    **pose_datasets.FORMATS,
    **pretrain_datasets.FORMATS,
    **seg_datasets.FORMATS,
}
_RULES: dict[str, MetricRules] = {
    **action_metrics.RULES,
    **det_metrics.RULES,
    **pose_metrics.RULES,
    **pretrain_metrics.RULES,
    **seg_metrics.RULES,
}
CLASS_LAYERS = (
    *det_heads.LAYERS,
    *pose_heads.LAYERS,
    *pretrain_heads.LAYERS,
    *seg_heads.LAYERS,
)
ENTANGLED_HEADS = (*det_heads.ENTANGLED, *pose_heads.ENTANGLED, *seg_heads.ENTANGLED)
OTHER_CLASSES = (*det_heads.OTHER_CLASSES, *seg_heads.OTHER_CLASSES)
TEXT_ENCODERS = (*det_heads.TEXT_ENCODERS, *seg_heads.TEXT_ENCODERS)
CLASSES, KEYPOINTS = ClassMetainfo(), KeypointMetainfo()


def format_of(dataset: object) -> DatasetFormat:
    """Return the format of a dataset, or of a dataset class."""
    return _nearest(_FORMATS, dataset) or DatasetFormat()


def rules_of(metric: object) -> MetricRules:
    """Return the way to fit a metric to a set's classes."""
    return _nearest(_RULES, metric) or MetricRules()


def kind_of(metainfo: Settings) -> ClassMetainfo:
    """Return ``KEYPOINTS`` for the metainfo of a pose dataset, and else ``CLASSES``."""
    return KEYPOINTS if 'keypoint_id2name' in metainfo else CLASSES


def names_in(metainfo: Settings) -> tuple[str, ...] | None:
    """Return the classes, or the keypoints, that a metainfo names."""
    return kind_of(metainfo).names(metainfo)


def _nearest(table: Mapping[str, Row], thing: object) -> Row | None:
    return next((table[name] for name in ancestors(thing) if name in table), None)
