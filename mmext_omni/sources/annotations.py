"""Points a copied evaluator at the annotations of the set that it is to score."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mmengine.evaluator import Evaluator

from ..toolboxes.common.datasets import chosen_rows, is_further_file, leaves, paths_of
from ..toolboxes.common.metrics import (
    OUTPUT_FILES,
    holds_annotations,
    names_annotations,
)
from ..utils.errors import ConfigError
from ..utils.settings import type_name


def retarget_evaluator(
    evaluator: Any, old: object, new: object, written: Collection[str] = ()
) -> Any:
    """Rewrite an evaluator that was written for the dataset ``old``, for ``new``.

    Each path of ``old`` in it becomes that of ``new``. Annotations that cannot be
    traced like that are refused. The datasets may be configs or objects.

    Args:
        evaluator: A config or an object, or a list of either.
        old, new: The dataset that it was written for, and the dataset to score.
        written: The evaluator's keys that the new set gives itself, and that stay.
    """
    before = [paths_of(leaf) for leaf in leaves(old)]
    after = [paths_of(leaf) for leaf in leaves(new)]
    is_part = chosen_rows(new) not in ([], chosen_rows(old))
    is_same = any(before) and _real_paths(before) == _real_paths(after)
    if old is new or (is_same and not is_part):
        return evaluator
    if isinstance(evaluator, (list, tuple)):
        return [retarget_evaluator(item, old, new, written) for item in evaluator]
    if not isinstance(evaluator, Mapping):
        metrics = evaluator.metrics if isinstance(evaluator, Evaluator) else [evaluator]
        for metric in filter(holds_annotations, metrics):
            _refuse(metric, "another set's annotations, which it holds", 'ann_file')
        return evaluator

    retargeted = dict(evaluator)
    for key, value in evaluator.items():
        if key == 'metrics':
            retargeted[key] = retarget_evaluator(value, old, new, written)
        elif isinstance(value, (str, os.PathLike)) and key not in ('type', *written):
            retargeted[key] = _retarget_path(evaluator, key, before, after)
            if is_part and names_annotations(key) and _looks_like_a_path(value, key):
                _refuse(evaluator, f'all of {key}, though indices picks a part', key)
    return retargeted


def _retarget_path(
    metric: Mapping[str, Any],
    key: str,
    before: list[dict[str, str]],
    after: list[dict[str, str]],
) -> object:
    """Return the new dataset's counterpart of the path in ``metric[key]``."""
    real_path = os.path.realpath(metric[key])
    roles = [
        role
        for paths in before
        for role, path in paths.items()
        if os.path.realpath(path) == real_path
    ]
    if roles and len(before) == len(after) == 1 and roles[0] in after[0]:
        path = after[0][roles[0]]
        if roles[0] == 'ann_file' and Path(path).suffix != Path(metric[key]).suffix:
            _refuse(metric, f'{path!r}, which is another kind of file', key)
        return path
    is_input = names_annotations(key) or (
        is_further_file(key) and key not in OUTPUT_FILES
    )
    if roles or (is_input and _looks_like_a_path(metric[key], key)):
        _refuse(metric, f"{key}={metric[key]!r}, which is another set's", key)
    return metric[key]


def _looks_like_a_path(value: str | os.PathLike[str], key: str) -> bool:
    return key.endswith(('file', 'path', 'dir', 'prefix')) or os.path.exists(value)


def _real_paths(datasets: list[dict[str, str]]) -> list[dict[str, str]]:
    return [
        {role: os.path.realpath(path) for role, path in paths.items()}
        for paths in datasets
    ]


def _refuse(metric: object, what: str, key: str) -> None:
    name = type_name(metric)
    raise ConfigError(
        f'its copy of {name} would score it against {what}. Give it an evaluator of '
        f'its own, such as evaluator=dict(type={name!r}, {key}=...).'
    )
