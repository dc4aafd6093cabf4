"""Which sets ``OmniEvalHook`` scores: one of its own, or the Runner's."""

from __future__ import annotations

from mmengine.evaluator import Evaluator
from mmengine.runner import Runner

from ..compat.runner import given_dataloader, given_val_evaluator
from ..errors import ConfigError, blame
from ..settings import Settings
from .sets import (
    EvalSet,
    SetsLoop,
    build_evaluator,
    build_source,
    find_method,
    key_families,
    title_of,
)


def own_set(
    runner: Runner,
    name: str | None,
    dataloader: object,
    evaluator: object,
    eval_kwargs: Settings,
    predicts: bool,
) -> EvalSet:
    """The set of a hook's ``dataloader``. ``val_evaluator`` fits only predictions."""
    parent = given_dataloader(runner, 'val') or given_dataloader(runner, 'train')
    with blame(title_of(name)):
        source = build_source(name, dataloader, parent)
        fallback = given_val_evaluator(runner)
        if evaluator is not None:
            evaluator = build_evaluator(runner, evaluator)
        elif predicts and fallback is not None and not find_method(source, 'evaluate'):
            evaluator = build_evaluator(runner, fallback, fresh=True)
    return EvalSet(name, source, evaluator, eval_kwargs)


def validation_sets(
    runner: Runner, evaluator: object, eval_kwargs: Settings
) -> list[EvalSet]:
    """The Runner's validation sets, scored by ``evaluator`` if one is given."""
    loop = runner.val_loop
    if loop is None:
        raise ConfigError(
            'the Runner has no validation set. Give the hook a dataloader.'
        )
    sets = list(loop.sets) if isinstance(loop, SetsLoop) else []
    if sets and evaluator is None and not eval_kwargs:
        return sets

    def scorer() -> Evaluator:
        if evaluator is None:
            return loop.evaluator
        return build_evaluator(runner, evaluator, fresh=True)

    if not sets:
        main = build_source(None, loop.dataloader)
        return [EvalSet(None, main, scorer(), eval_kwargs)]
    return [EvalSet(one.name, one.source, scorer(), eval_kwargs) for one in sets]


def validation_key_families(runner: Runner) -> set[tuple[str, str]]:
    """``EvalSet.key_families`` of everything that the validation loop reports."""
    if isinstance(loop := runner.val_loop, SetsLoop):
        return {family for one in loop.sets for family in one.key_families()}
    return set() if loop is None else key_families(runner.val_evaluator)
