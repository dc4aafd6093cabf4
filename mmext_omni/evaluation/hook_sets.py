"""Finds the Runner's validation sets, and builds an ``OmniEvalHook``'s own set."""

from __future__ import annotations

from mmengine.evaluator import Evaluator
from mmengine.runner import Runner

from ..compat.runner import given_dataloader, given_evaluator
from ..extension import OmniEvalLoop
from ..labels.building import BuiltDataset
from ..labels.run import RunClasses
from ..sources.annotations import retarget_evaluator
from ..sources.set_entries import title_of
from ..utils.errors import ConfigError, error_context
from ..utils.settings import Settings, type_name
from .output_paths import separate_output_paths, with_own_outputs
from .set_builder import SetBuilder
from .sets import EvalSet, build_evaluator, build_source, key_families


def build_hook_set(
    runner: Runner,
    name: str | None,
    entry: Settings,
    eval_kwargs: Settings,
    predicts: bool,
    classes: RunClasses,
) -> EvalSet:
    """Build the set of a hook's ``entry``.

    ``val_evaluator`` is the fallback only if the hook ``predicts``, since it can score
    nothing else.
    """
    loop = runner.val_loop
    evaluator = given_evaluator(runner, 'val') if predicts else None
    main = dict(dataloader=given_dataloader(runner, 'val'), evaluator=evaluator)
    others = loop.entries if isinstance(loop, OmniEvalLoop) else {}
    builder = SetBuilder(runner, 'val', main, others, classes)
    built = builder.build(name, entry, eval_kwargs, for_hook=True)
    if built.evaluator is not None and _has_loader_and_evaluator(loop):
        separate_output_paths(
            loop.evaluator, built.evaluator, name or 'hook', with_test_outputs=False
        )
    return built


def validation_sets(
    runner: Runner, evaluator: object = None, eval_kwargs: Settings | None = None
) -> list[EvalSet]:
    """Return the Runner's validation sets, scored by ``evaluator`` if it is given."""
    if (loop := runner.val_loop) is None:
        raise ConfigError(
            'the Runner has no validation set. Give the hook a dataloader.'
        )
    if not _has_loader_and_evaluator(loop):
        raise ConfigError(
            f'{type_name(loop)} does not have a single dataloader and evaluator that '
            'the hook could use. Give the hook its own.'
        )
    if isinstance(loop, OmniEvalLoop):
        if evaluator is None and not eval_kwargs:
            return list(loop.sets)
        parts = [
            (eval_set.name, eval_set.source, eval_set.built) for eval_set in loop.sets
        ]
    else:
        source = build_source(None, loop.dataloader)
        parts = [(None, source, BuiltDataset(source.dataset))]

    _, main_source, _ = parts[0]
    main = main_source.dataset
    sets = []
    for name, source, built in parts:
        with error_context(title_of(name)):
            scorer = loop.evaluator
            if evaluator is not None:  # which was written with the main set in mind
                retargeted = retarget_evaluator(evaluator, main, source.dataset)
                if name is not None:
                    retargeted = with_own_outputs(retargeted, name, evaluator, None)
                scorer = build_evaluator(runner, retargeted, fresh=True)
        sets.append(
            EvalSet(
                runner,
                name,
                source,
                scorer,
                eval_kwargs,
                built,
                has_own_evaluator=name is None,
            )
        )
        if name is not None:
            separate_output_paths(
                sets[0].evaluator, scorer, name, with_test_outputs=False
            )
    return sets


def validation_key_families(runner: Runner) -> set[tuple[str, str]]:
    """Return the ``EvalSet.key_families`` of all that the validation loop reports."""
    loop = runner.val_loop
    if isinstance(loop, OmniEvalLoop):
        return {family for eval_set in loop.sets for family in eval_set.key_families()}
    return key_families(loop.evaluator) if _has_loader_and_evaluator(loop) else set()


def _has_loader_and_evaluator(loop: object) -> bool:
    """Return whether ``loop`` has one dataloader and one evaluator, like ValLoop."""
    has_evaluator = isinstance(getattr(loop, 'evaluator', None), Evaluator)
    return has_evaluator and hasattr(loop, 'dataloader')


def validation_datasets(runner: Runner) -> dict[str | None, object]:
    """Return the dataset of each set of the validation loop, whatever its type."""
    loop = runner.val_loop
    if isinstance(loop, OmniEvalLoop):
        return {eval_set.name: eval_set.source.dataset for eval_set in loop.sets}
    return {None: getattr(getattr(loop, 'dataloader', None), 'dataset', None)}
