"""How mmseg's metrics are fitted to a set's classes."""

from __future__ import annotations

from typing import Any

from ..common.metrics import MetricRules, ScoredClasses, ScoresOwnFiles


class IoU(MetricRules):
    """Rules for ``IoUMetric``.

    It leaves a class out of its means if neither the truth nor a prediction has it.
    """

    target = 'pixels'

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
