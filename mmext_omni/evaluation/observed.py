"""Which sets ``OmniEvalHook`` scores: one of its own, or the Runner's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.runner import Runner

from ..compat.runner import given_dataloader, given_val_evaluator
from ..errors import ConfigError, blame
from .sets import (
    EvalSet,
    build_evaluator,
    build_loader,
    find_method,
    key_families,
    label_of,
)


def own_set(
    runner: Runner,
    name: str | None,
    dataloader: Any,
    evaluator: Any,
    eval_kwargs: Mapping[str, Any],
    predicts: bool,
) -> EvalSet:
    """The set of a hook's ``dataloader``. ``val_evaluator`` fits only predictions."""
    parent = given_dataloader(runner, 'val') or given_dataloader(runner, 'train')
    with blame(label_of(name)):
        loader, fallback = build_loader(dataloader, parent), given_val_evaluator(runner)
        if evaluator is not None:
            evaluator = build_evaluator(runner, evaluator)
        elif predicts and fallback is not None and not find_method(loader, 'evaluate'):
            evaluator = build_evaluator(runner, fallback, fresh=True)
    return EvalSet(name, loader, evaluator, eval_kwargs)


def validation_sets(
    runner: Runner, evaluator: Any, eval_kwargs: Mapping[str, Any]
) -> list[EvalSet]:
    """The Runner's validation sets, scored by ``evaluator`` if one is given."""
    loop = runner.val_loop
    if loop is None:
        raise ConfigError(
            'the Runner has no validation set. Give the hook a dataloader.'
        )
    sets = getattr(loop, 'sets', None)
    if sets and evaluator is None and not eval_kwargs:
        return sets

    def scorer() -> Any:
        if evaluator is None:
            return loop.evaluator
        return build_evaluator(runner, evaluator, fresh=True)

    loaders = (
        {one.name: one.loader for one in sets} if sets else {None: loop.dataloader}
    )
    return [
        EvalSet(name, data, scorer(), eval_kwargs) for name, data in loaders.items()
    ]


def validation_key_families(runner: Runner) -> set[tuple[str, str]]:
    """``EvalSet.key_families`` of everything that the validation loop reports."""
    if runner.val_loop is None:
        return set()
    named = (one.key_families() for one in getattr(runner.val_loop, 'sets', ()))
    return key_families(runner.val_evaluator).union(*named)
