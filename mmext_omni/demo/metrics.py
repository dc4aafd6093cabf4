"""Scores for the demo's models, in percent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS


class _SampleMetric(BaseMetric):
    default_prefix = ''

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results.extend(data_samples)


@METRICS.register_module()
class DigitAccuracy(_SampleMetric):
    """How often the prediction is the label."""

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        hits = sum(result['prediction'] == result['label'] for result in results)
        return dict(accuracy=100 * hits / len(results))


@METRICS.register_module()
class NearestNeighbourAccuracy(_SampleMetric):
    """How often the nearest other embedding has the same label."""

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        embeddings = torch.stack([result['embedding'] for result in results])
        labels = torch.tensor([result['label'] for result in results])
        nearest = (embeddings @ embeddings.T).fill_diagonal_(-torch.inf).argmax(dim=1)
        return dict(accuracy=100 * (labels[nearest] == labels).double().mean().item())
