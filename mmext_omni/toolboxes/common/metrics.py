"""Where metrics read the truth and write files, and the rules that fit them to sets."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...utils.errors import ConfigError
from ...utils.settings import Settings, type_name
from ..registry import row_for

#: The settings in which a metric has the folder, or the file, that it writes.
OUTPUT_FOLDERS = ('output_dir', 'csv_dir', 'save_dir')
OUTPUT_FILES = (
    *('outfile_prefix', 'out_file_path', 'outfile_path', 'file_path'),
    *('proposals_file', 'out'),
)
#: The attribute that mmseg's test script sets for ``--out``.
SET_BY_SCRIPT = 'output_dir'
ByClass = Mapping[str, Sequence[float]]
_HELD_TRUTH = ('ann_file', '_coco_api', '_lvis_api', 'coco')


def fills_folder_of_prefix(metric: object) -> bool:
    """Return whether a metric, or its config, takes its prefix's whole folder."""
    return type_name(metric) == 'PoseTrack18Metric'


def names_annotations(key: str) -> bool:
    """Return whether a metric's setting named ``key`` says where the truth is."""
    return bool(re.search(r'(^|_)(ann\w*|gt|seg_prefix)(_|$)', key))


def holds_annotations(metric: object) -> bool:
    """Return whether a built metric has been given the truth."""
    return any(getattr(metric, key, None) for key in _HELD_TRUTH)


def scores_detections(key: str) -> bool:
    """Return whether ``key`` names an average precision or recall."""
    return bool(re.search(r'(?<![A-Za-z])m?A[PR]', key))


def is_no_score(key: str, value: float) -> bool:
    """Return whether ``value`` is COCO's mark for no objects of a size or a class."""
    if is_per_class(key):
        return math.isnan(value)
    return value == -1 and scores_detections(key)


def is_per_class(key: str) -> bool:
    """Return whether ``key`` names the average precision of one class."""
    return key.endswith('_precision')


@dataclass(frozen=True)
class ScoredClasses:
    """The classes in which a set's metrics are given predictions.

    Args:
        names: The name of each label that the metrics are given.
        label_of: The label of each name in the set's files, unless that is dropped.
        own: The name of each label in the set's files.
        void: The value of the pixels that are not scored.
    """

    names: tuple[str, ...]
    label_of: Mapping[str, int]
    own: tuple[str, ...]
    void: int

    @property
    def labelled(self) -> set[int]:
        """The labels that the set's annotations may have."""
        return set(self.label_of.values())

    def refuse_changes(self, metric: object) -> None:
        """Refuse drops and merges, for a metric that scores the files as they are."""
        dropped = [name for name in self.own if name not in self.label_of]
        if dropped or len(self.labelled) < len(self.label_of):
            what = f'drop {dropped[0]!r}' if dropped else 'merge two of them'
            raise ConfigError(
                f'{type_name(metric)} scores all that its annotations name, as they '
                f'name it, so labels cannot {what}. Do that in the annotations, or use '
                'another metric.'
            )


class MetricRules:
    """Fits a metric to a set's classes. This base serves a metric that is not known."""

    #: What the metric scores, as in ``DatasetFormat``, if the dataset does not tell.
    target: str | None = None
    #: Whether the metric scores each class by itself, so that classes do not compete.
    is_multi_label = False

    def needs_own_classes(self, metric: Any) -> bool:
        """Return whether ``metric`` reads the set's numbers and names from a file."""
        return holds_annotations(metric)

    def known_keys(self, metric: Any) -> list[str]:
        """List the keys of ``metric``, if it may omit some for an untrained model."""
        return []

    def scores_of_no_predictions(self, metric: Any) -> dict[str, float]:
        """Return the scores that ``metric`` leaves out if the model finds nothing."""
        return {}

    def by_class(self, metric: Any, results: list[Any], values: Settings) -> ByClass:
        """Return the scores that ``metric`` has for each class, in their order.

        It has just computed its ``values`` from ``results``.
        """
        return {k: v for k, v in values.items() if k.endswith('_classwise')}

    def order(self, metric: Any) -> Sequence[str] | None:
        """Return the set's names in the order that ``metric`` needs, if any."""
        return None

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        """Return the attributes that ``metric`` must have while it scores the set."""
        if self.needs_own_classes(metric):
            classes.refuse_changes(metric)
        return {}


class ScoresOwnFiles(MetricRules):
    """Rules for a metric that finds the truth by itself, or relies on fixed numbers."""

    def needs_own_classes(self, metric: Any) -> bool:
        return True


def rescaled(
    metric: Any, factor_of: Callable[[str, list[Any]], float | None]
) -> dict[str, Any]:
    """Return an override that multiplies results by ``factor_of(key, results)``."""
    compute = metric.compute_metrics

    def compute_metrics(results: list[Any]) -> dict[str, Any]:
        values = compute(results)
        factors = {key: factor_of(key, results) for key in values}
        return {k: v * factors[k] if factors[k] else v for k, v in values.items()}

    return dict(compute_metrics=compute_metrics)


def rules_of(metric: object) -> MetricRules:
    """Return the rules that fit ``metric`` to a set's classes."""
    return row_for('metrics', metric) or MetricRules()
