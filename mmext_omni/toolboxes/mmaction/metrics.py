"""How mmaction2's metrics are fitted to a set's classes."""

from __future__ import annotations

from typing import Any

from ..common.metrics import MetricRules, ScoredClasses, rescaled


class Accuracy(MetricRules):
    """Rules for ``AccMetric``.

    Its ``mean1`` would count each predicted class that the set lacks as a zero.
    """

    target = 'images'

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        def factor_of(key: str, results: list[Any]) -> float | None:
            if key != 'mean1':
                return None
            seen = {n for r in results for n in (r['label'], r['pred'].argmax())}
            return len(seen) / len(seen & classes.labelled)

        lacks_some = len(classes.labelled) < len(classes.names)
        return rescaled(metric, factor_of) if lacks_some else {}


RULES = {'mmaction.AccMetric': Accuracy()}
