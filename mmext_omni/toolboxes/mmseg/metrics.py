"""How mmseg's metrics are fitted to a set's classes."""

from __future__ import annotations

from typing import Any

from ...utils.settings import Settings
from ..common.metrics import ByClass, MetricRules, ScoredClasses, ScoresOwnFiles


class IoU(MetricRules):
    """Rules for ``IoUMetric``.

    It leaves a class out of its means if neither the truth nor a prediction has it.
    """

    target = 'pixels'

    def by_class(self, metric: Any, results: list[Any], values: Settings) -> ByClass:
        if metric.format_only:
            return {}
        areas = (sum(area) for area in zip(*results))
        options = metric.metrics, metric.nan_to_num, metric.beta
        scores = metric.total_area_to_metrics(*areas, *options)
        return {
            key: (100 * score.astype(float)).round(2).tolist()
            for key, score in scores.items()
            if key != 'aAcc'
        }

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        overrides: dict[str, Any] = dict(ignore_index=classes.void)
        count = metric.intersect_and_union

        # With one class, the metric's histogram from 0 to 0 would count any value.
        def count_one(prediction: Any, truth: Any, _: int, void: int) -> Any:
            return tuple(areas[:1] for areas in count(prediction, truth, 2, void))

        if len(classes.names) == 1:
            overrides['intersect_and_union'] = count_one
        return overrides


RULES = {'mmseg.IoUMetric': IoU(), 'mmseg.CityscapesMetric': ScoresOwnFiles()}
