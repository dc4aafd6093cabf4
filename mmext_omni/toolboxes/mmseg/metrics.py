"""How mmseg's metrics are fitted to a set's classes."""

from __future__ import annotations

from typing import Any

from ..common.scoring import MetricRules, ScoredClasses, ScoresOwnFiles


class IoU(MetricRules):
    """Leaves a class out of its means if neither the truth nor a prediction has it."""

    target = 'pixels'

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        return dict(ignore_index=classes.void)


RULES = {'mmseg.IoUMetric': IoU(), 'mmseg.CityscapesMetric': ScoresOwnFiles()}
