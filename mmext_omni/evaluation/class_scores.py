"""Takes the scores that metrics only print, return as bare lists, or leave out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Optional

from mmengine.dist import broadcast_object_list
from mmengine.evaluator import Evaluator

from ..toolboxes.common.metrics import rules_of
from ..utils.patching import intercepting
from ..utils.settings import to_builtin

#: By a metric's key, and then by the class's name. ``None`` if a class has no score.
ClassScores = dict[str, dict[str, Optional[float]]]


@contextmanager
def noting_class_scores(
    evaluator: Evaluator | None, found: ClassScores
) -> Iterator[None]:
    """Put into ``found`` what the metrics compute in a ``with`` block. A collective."""
    with ExitStack() as stack:
        for metric in evaluator.metrics if evaluator else ():
            if hasattr(metric, 'compute_metrics'):
                note = partial(_compute, metric, found)
                stack.enter_context(intercepting(metric, 'compute_metrics', note))
        yield
    shared = [found]
    broadcast_object_list(shared)  # only rank 0 computes
    found.update(shared[0])


def _compute(
    metric: Any,
    found: ClassScores,
    compute: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    values = compute(*args, **kwargs)
    if isinstance(values, dict) and not values:  # or a watched key would be missing
        values = rules_of(metric).scores_of_no_predictions(metric)
    names = (getattr(metric, 'dataset_meta', None) or {}).get('classes')
    if not (names and args and isinstance(values, dict)):
        return values
    prefix = f'{metric.prefix}/' if getattr(metric, 'prefix', None) else ''
    for key, scores in rules_of(metric).by_class(metric, args[0], values).items():
        if isinstance(scores := to_builtin(scores), list) and len(scores) == len(names):
            found[prefix + key.removesuffix('_classwise')] = {
                name: None if math.isnan(one) else one
                for name, one in zip(names, scores)
            }
    return values
