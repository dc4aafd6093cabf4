"""Which sets ``OmniEvalHook`` scores: one of its own, or the Runner's."""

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
from .output_paths import separate_output_paths
from .set_builder import SetBuilder
from .sets import EvalSet, build_evaluator, build_source, key_families


def own_set(
    runner: Runner,
    name: str | None,
    entry: Settings,
    eval_kwargs: Settings,
    predicts: bool,
    classes: RunClasses,
) -> EvalSet:
    """The set of a hook's ``entry``. ``val_evaluator`` fits only predictions."""
    loop, evaluator = (
        runner.val_loop,
        given_evaluator(runner, 'val') if predicts else None,
    )
    main = dict(dataloader=given_dataloader(runner, 'val'), evaluator=evaluator)
    others = loop.entries if isinstance(loop, OmniEvalLoop) else {}
    builder = SetBuilder(runner, 'val', main, others, classes)
    built = builder.build(name, entry, eval_kwargs, for_hook=True)
    if built.evaluator is not None and _is_plain(loop):
        separate_output_paths(
            loop.evaluator, built.evaluator, name or 'hook', with_test_outputs=False
        )
    return built


def validation_sets(
    runner: Runner, evaluator: object = None, eval_kwargs: Settings | None = None
) -> list[EvalSet]:
    """The Runner's validation sets, scored by ``evaluator`` if one is given."""
    if (loop := runner.val_loop) is None:
        raise ConfigError(
            'the Runner has no validation set. Give the hook a dataloader.'
        )
    if not _is_plain(loop):
        raise ConfigError(
            f'{type_name(loop)} has not one dataloader and one evaluator to borrow. '
            'Give the hook its own.'
        )
    if isinstance(loop, OmniEvalLoop):
        if evaluator is None and not eval_kwargs:
            return list(loop.sets)
        parts = [(one.name, one.source, one.built) for one in loop.sets]
    else:
        source = build_source(None, loop.dataloader)
        parts = [(None, source, BuiltDataset(source.dataset))]

    sets, main = [], parts[0][1].dataset
    for name, source, built in parts:
        with error_context(title_of(name)):
            scorer = loop.evaluator
            if evaluator is not None:  # which was written with the main set in mind
                followed = retarget_evaluator(evaluator, main, source.dataset)
                scorer = build_evaluator(runner, followed, fresh=True)
        sets.append(
            EvalSet(runner, name, source, scorer, eval_kwargs, built, name is None)
        )
        if name is not None:
            separate_output_paths(
                sets[0].evaluator, scorer, name, with_test_outputs=False
            )
    return sets


def validation_key_families(runner: Runner) -> set[tuple[str, str]]:
    """``EvalSet.key_families`` of everything that the validation loop reports."""
    if isinstance(loop := runner.val_loop, OmniEvalLoop):
        return {family for one in loop.sets for family in one.key_families()}
    return key_families(loop.evaluator) if _is_plain(loop) else set()


def _is_plain(loop: object) -> bool:
    """Whether a loop has one dataloader and one evaluator, as the stock one has."""
    has_evaluator = isinstance(getattr(loop, 'evaluator', None), Evaluator)
    return has_evaluator and hasattr(loop, 'dataloader')


def validation_datasets(runner: Runner) -> dict[str | None, object]:
    """Return the dataset of each set of the validation loop, whatever its type."""
    if isinstance(loop := runner.val_loop, OmniEvalLoop):
        return {one.name: one.source.dataset for one in loop.sets}
    return {None: getattr(getattr(loop, 'dataloader', None), 'dataset', None)}
