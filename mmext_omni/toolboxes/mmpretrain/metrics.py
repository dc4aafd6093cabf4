"""How mmpretrain's metrics are fitted to a set's classes."""

from __future__ import annotations

from typing import Any

from ...utils.errors import ConfigError
from ..common.metrics import MetricRules, ScoredClasses, rescaled


class MultiLabel(MetricRules):
    """Would count a class that the set does not label as absent from every image."""

    target = 'images'
    is_multi_label = True

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        own, compute = (
            [*dict.fromkeys(classes.label_of.values())],
            metric.compute_metrics,
        )

        # Beside a metric in which all classes compete, it is given all scores.
        def compute_metrics(results: list[Any]) -> Any:
            return compute([{k: v[own] for k, v in one.items()} for one in results])

        return {
            **super().overrides(metric, classes),
            'compute_metrics': compute_metrics,
        }


class Accuracy(MetricRules):
    """Fails on more guesses than there are classes."""

    target = 'images'

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        if max(metric.topk) > len(classes.names):
            raise ConfigError(
                f'Accuracy has topk={metric.topk}, but this set is scored in '
                f'{len(classes.names)} classes. Give it evaluator=dict(topk=(1,)).'
            )
        return {}


class Confusion(MetricRules):
    """Has a count of classes, which was written for the model."""

    target = 'images'

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        return dict(num_classes=len(classes.names))


class SingleLabel(Confusion):
    """Its macro averages would count each class that the set lacks as a zero."""

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        overrides = super().overrides(metric, classes)
        factor = len(classes.names) / len(classes.labelled)
        if metric.average == 'macro' and factor != 1:
            overrides |= rescaled(
                metric, lambda key, _: None if 'support' in key else factor
            )
        return overrides


RULES = {
    'mmpretrain.Accuracy': Accuracy(),
    'mmpretrain.AveragePrecision': MultiLabel(),
    'mmpretrain.MultiLabelMetric': MultiLabel(),
    'mmpretrain.ConfusionMatrix': Confusion(),
    'mmpretrain.SingleLabelMetric': SingleLabel(),
}
