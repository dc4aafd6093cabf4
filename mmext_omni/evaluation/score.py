"""Combines the sets' metrics into one score, by which to choose the best checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..toolboxes.common.metrics import scores_detections
from ..utils.errors import ConfigError, check_keys, error_context, is_number, log
from ..utils.settings import without_directives
from ..utils.tensors import scalars_of

SCORE = 'score'


def read_score(score: object) -> dict[str, float]:
    """Check a loop's ``score``, and return the factor of each metric's key."""
    if score is None:
        return {}
    factors = without_directives(score) if isinstance(score, Mapping) else {}
    is_valid = (isinstance(k, str) and is_number(v) for k, v in factors.items())
    if not factors or not all(is_valid):
        raise ConfigError(
            f'score is {score!r}. Give a number for each metric, as in '
            "score={'coco/bbox_mAP': 100, 'seg/mIoU': 1}."
        )
    return factors


def add_score(metrics: dict[str, Any], factors: Mapping[str, float]) -> None:
    """Add the weighted sum to ``metrics``, if there are any ``factors``."""
    if not factors:
        return
    numbers = scalars_of(metrics)
    prefixes = {key.rpartition('/')[0] for key in numbers}
    # A metric that reports no key is not a misspelling: COCO's may have no detections.
    silent = [key for key in factors if key.rpartition('/')[0] not in {'', *prefixes}]
    for key in silent:
        numbers[key] = 0.0 if scores_detections(key) else math.nan
        log(f'Nothing was reported as {key!r}, which score counts as {numbers[key]}.')
    with error_context(SCORE):
        check_keys('metric', factors, numbers)
        if SCORE in metrics:
            raise ConfigError('a metric reports this key too. Give it a prefix.')
    metrics[SCORE] = sum(factor * numbers[key] for key, factor in factors.items())
