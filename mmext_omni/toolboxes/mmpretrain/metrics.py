"""How mmpretrain's metrics are fitted to a set's classes."""

from __future__ import annotations

from typing import Any

from ...utils.errors import ConfigError
from ..common.metrics import MetricRules, ScoredClasses, rescaled


class MultiLabel(MetricRules):
    """Rules for multi-label metrics, which get only the classes that the set labels.

    They would count any other class as absent from every image.
    """

    target = 'images'
    is_multi_label = True

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        labels = list(dict.fromkeys(classes.label_of.values()))
        compute = metric.compute_metrics

        # If another metric lets all classes compete, this metric gets all scores too.
        def compute_metrics(results: list[Any]) -> Any:
            return compute([{k: v[labels] for k, v in r.items()} for r in results])

        return {
            **super().overrides(metric, classes),
            'compute_metrics': compute_metrics,
        }


class Accuracy(MetricRules):
    """Rules for ``Accuracy``, which fails if ``topk`` exceeds the number of classes."""

    target = 'images'

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        if max(metric.topk) > len(classes.names):
            raise ConfigError(
                f'Accuracy has topk={metric.topk}, but this set is scored in '
                f'{len(classes.names)} classes. Give it evaluator=dict(topk=(1,)).'
            )
        return {}


class Confusion(MetricRules):
    """Rules for a metric whose ``num_classes`` was written for the model."""

    target = 'images'

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        return dict(num_classes=len(classes.names))


class SingleLabel(Confusion):
    """Rules for ``SingleLabelMetric``.

    Its macro averages would count each class that the set lacks as a zero.
    """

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
