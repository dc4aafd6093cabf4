"""Reads the classes of a whole config, so that every program refuses the same ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.model import BaseTTAModel
from mmengine.runner import Runner

from ..compat.loops import loop_class
from ..compat.modules import unwrapped
from ..compat.runner import given_dataloader, given_evaluator, given_loop
from ..extension import MultiTaskModel, OmniEvalLoop
from ..sources.config_files import read_for
from ..sources.like import LIKE, written_keys
from ..sources.like_datasets import FILE_SPECIFIC_KEYS
from ..sources.parse import MAIN, is_dataloader_dict, parse_source
from ..sources.routes import Routes, routes_of
from ..sources.set_entries import (
    STAGES,
    SetLikeResolver,
    set_entries,
    title_of,
    with_label_keys,
)
from ..sources.sizes import measure
from ..sources.source import Source
from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.keypoints import KEYPOINT_CONVERTERS
from ..utils.errors import ConfigError, error_context, is_number
from ..utils.seeding import preserve_generators
from ..utils.settings import Settings, get_setting, keys_in, values_of
from .entry import ALL, DatasetEntry
from .model import TaskModel
from .naming import RENUMBERED
from .run import RunClasses
from .training import LoadPolicy, TrainingSetup

_FROM_LIKE = (
    'chose_classes',
    'copied_names',
    'copied_type',
    'dropped_reduce_zero_label',
)


class Stage(NamedTuple):
    """What a config gives for validation, or for the test."""

    loop: Any
    dataloader: Any
    evaluator: Any

    @property
    def main(self) -> dict[str, Any]:
        """The entry of the stage's main set."""
        return dict(dataloader=self.dataloader, evaluator=self.evaluator)


@dataclass(frozen=True)
class RunConfig:
    """The parts of a config, besides its training sources, that bear on its classes.

    Args:
        routes, models: The routes to the model's tasks, and each task's model.
        stages: The config's ``'val'`` and ``'test'`` stages, if it has them.
        read_config: Loads a config file by the name that ``like`` gives.
        scope: The config's ``default_scope``, if that is not in effect.
    """

    routes: Routes
    models: Mapping[str, TaskModel]
    stages: Mapping[str, Stage]
    read_config: Callable[[str], Config]
    scope: str | None = None

    @classmethod
    def of(cls, runner: Runner) -> RunConfig:
        """Read the ``RunConfig`` of a Runner."""
        parts = given_loop, given_dataloader, given_evaluator
        stages = {s: Stage(*(part(runner, s) for part in parts)) for s in STAGES}
        present = {
            name: stage for name, stage in stages.items() if stage.loop is not None
        }
        read = partial(read_for, runner)
        return cls(routes_of(runner.model), task_models_of(runner), present, read)

    def open_classes(
        self,
        sources: Mapping[str, Any],
        classes: object,
        access: LoadPolicy,
        ready: Mapping[str, object] | None = None,
        is_omni: bool = True,
    ) -> RunClasses:
        """Return the run's classes, and refuse a source, head or set that does not fit.

        Args:
            sources: The training sources by name, with ``like`` resolved.
            classes: ``train_cfg.classes``.
            access: Which datasets may be loaded to read their names.
            ready: The datasets of the sources that are ready loaders.
            is_omni: If ``False``, a stock loop trains, on main's numbers as they are.
        """
        voids = _ignore_indices([stage.evaluator for stage in self.stages.values()])
        entries = describe_sources(sources, self.routes, ready or {}, voids)
        if not is_omni:
            entries = [
                replace(entry, labels='own', background=None, absent=None)
                for entry in entries
            ]
        training = TrainingSetup(
            self.models, self.routes.shared, entries, classes, is_omni
        )
        run = RunClasses(training, access)
        run.check_sources()
        if not is_omni:
            return run
        for name, stage in self.stages.items():
            if isinstance(stage.loop, Mapping):
                for entry in self.sets_of(name):
                    run.check_set(entry)
        return run

    def sets_of(self, name: str) -> Iterator[DatasetEntry]:
        """Describe the sets of a stage whose loop is not built, main first."""
        stage = self.stages[name]
        yield self.main_set(name)
        if not issubclass(loop_class(stage.loop), OmniEvalLoop):
            return
        others = set_entries(stage.loop)
        config_stage = self._config_stage(name)
        likes = SetLikeResolver(stage.main, others, self.read_config, config_stage)
        for set_name, entry in others.items():
            with error_context(title_of(set_name)):
                entry = likes.complete(entry)
                self.routes.check_entry(set_name, entry)
                described = self._describe(
                    set_name, entry, config_stage, stage, is_main=False
                )
            yield described

    def main_set(self, name: str) -> DatasetEntry:
        """Describe the main set of a stage."""
        stage, config_stage = self.stages[name], self._config_stage(name)
        with error_context(title_of(None)):
            return self._describe(
                None, with_label_keys(stage.main), config_stage, stage, True
            )

    def _config_stage(self, name: str) -> str:
        """Return the stage of the config whose sets the stage ``name`` scores.

        Under ``omni-test --val``, the test stage scores the validation sets.
        """
        return getattr(loop_class(self.stages[name].loop), 'config_stage', name)

    def _describe(
        self,
        name: str | None,
        entry: Settings,
        config_stage: str,
        stage: Stage,
        is_main: bool,
    ) -> DatasetEntry:
        loader = entry['dataloader']
        is_call = isinstance(loader, Mapping) and not is_dataloader_dict(loader)
        dataset = None if is_call else get_setting(loader, 'dataset')
        described = describe_set(
            name, entry, config_stage, self.routes, stage.main, dataset, is_main
        )
        title = f'{described.title} of {config_stage}_cfg'
        return replace(described, title=title, scope=described.scope or self.scope)


def describe_set(
    name: str | None,
    entry: Settings,
    user: str,
    routes: Routes,
    main: Settings,
    dataset: object,
    is_main: bool,
) -> DatasetEntry:
    """Return what a set's entry says of its labels.

    Args:
        name: The set's name. ``None`` for the main set, or for a hook's unnamed set.
        entry: The set's full entry.
        user: What scores the set: ``'val'``, ``'test'`` or ``'hook'``.
        routes: The model's routes.
        main: The main set's entry, whose evaluator serves a set that has none.
        dataset: The set's dataset config, or the dataset of its ready loader.
        is_main: Whether this is the main set.
    """
    evaluator = entry.get('evaluator') or main['evaluator']
    loader = entry['dataloader']
    if keys_in(evaluator) & set(KEYPOINT_CONVERTERS) and entry.get('labels') is None:
        entry = {**entry, 'labels': 'own'}
    is_dict = is_dataloader_dict(loader)
    return describe_labels(
        entry,
        dataset,
        name=user if name is None else f'{user}/{name}',
        title=title_of(name),
        task=routes.task_of(name),
        scope=loader.get('_scope_') if is_dict else None,
        is_main=is_main,
        is_set=True,
        is_ready=not is_dict,
        voids=_ignore_indices(evaluator),
    )


def _ignore_indices(evaluators: object) -> tuple[int, ...]:
    """Return each ``ignore_index`` in the config of evaluators, or in built ones."""
    built = getattr(evaluators, 'metrics', [evaluators])
    values = values_of('ignore_index', evaluators)
    values += [getattr(metric, 'ignore_index', None) for metric in built]
    return tuple(filter(is_number, values))


def needs_omni_loop(
    runner: Runner, stage: str, classes: RunClasses, runs: bool
) -> bool:
    """Return whether a loop that knows nothing of names would score main's set wrongly.

    Args:
        runner: A Runner that has this stage.
        stage: ``'val'`` or ``'test'``.
        classes: The run's classes.
        runs: Whether the stage is going to run, so that its dataset may be loaded.
    """
    config = RunConfig.of(runner)
    loop, dataloader, evaluator = config.stages[stage]
    if issubclass(loop_class(loop), OmniEvalLoop):
        return False
    if isinstance(dataloader, Mapping) and set(FILE_SPECIFIC_KEYS) & set(dataloader):
        return True
    entry = config.main_set(stage)
    if not isinstance(loop, Mapping) and hasattr(loop, 'dataloader'):  # no second load
        entry = replace(
            entry, dataset=get_setting(loop.dataloader, 'dataset'), is_ready=True
        )
    class_map = classes.check_set(entry, runs)
    if class_map is None:
        return False
    # mmdet's class-wise scores have wrong names unless a file's categories are sorted.
    return not class_map.is_as_stock or any(values_of('classwise', evaluator))


def check_stock_loop_is_right(runner: Runner, classes: RunClasses) -> None:
    """Refuse a stock validation loop whose labels are not numbered as in training."""
    loop = given_loop(runner, 'val')
    if loop is None or isinstance(loop, OmniEvalLoop) or classes.training.is_omni:
        return
    entry = RunConfig.of(runner).main_set('val')
    dataset = get_setting(getattr(loop, 'dataloader', None), 'dataset')
    class_map = classes.check_set(replace(entry, dataset=dataset, is_ready=True), True)
    if class_map is not None and not class_map.keeps_numbers:
        raise ConfigError(
            'val_dataloader numbers its classes otherwise than train_dataloader, so '
            "its scores would be wrong. Give val_cfg type='OmniValLoop'."
        )


def describe_labels(settings: Settings, dataset: object, **facts: Any) -> DatasetEntry:
    """Return what the ``settings`` of a source or a set say of its labels."""
    if LIKE in settings:
        facts.update({k: v for k, v in settings[LIKE].items() if k in _FROM_LIKE})
    else:
        facts.update(chose_classes='classes' in written_keys(settings))
    facts['scope'] = settings.get('_scope_') or facts.get('scope')
    facts.update({key: settings.get(key) for key in FILE_SPECIFIC_KEYS})
    return DatasetEntry(dataset=dataset, **facts)


def describe_sources(
    entries: Mapping[str, Any],
    routes: Routes,
    ready: Mapping[str, object],
    voids: tuple[int, ...],
) -> list[DatasetEntry]:
    """Describe the training sources.

    Args:
        entries: Dataloader dicts or ready loaders by name, main first.
        routes: The model's routes.
        ready: The datasets of the ready loaders that have been made.
        voids: The ``ignore_index`` of main's metrics.
    """
    described: list[DatasetEntry] = []
    for name, entry in entries.items():
        task = routes.task_of(name)
        title = f'source {name!r}'
        is_dict = is_dataloader_dict(entry)
        is_call = isinstance(entry, Mapping) and not is_dict
        with error_context(title):
            described.append(
                describe_labels(
                    entry if is_dict else {},
                    ready.get(name, None if is_call else get_setting(entry, 'dataset')),
                    name=name,
                    title=title,
                    task=task,
                    is_main=not described,
                    is_main_of_task=name == routes.main_source(task, entries),
                    is_ready=not is_dict,
                    voids=voids if task == routes.main else (),
                )
            )
    return described


def task_models(
    routes: Routes, plain_model: object = None, preprocessor: object = None
) -> dict[str, TaskModel]:
    """Return each task's model.

    Args:
        routes: The model's routes.
        plain_model: The model's config or module, if it is not a multi-task model.
        preprocessor: The config's top-level ``data_preprocessor``.
    """
    if isinstance(plain_model, Mapping) and preprocessor is not None:
        plain_model = {'data_preprocessor': preprocessor, **plain_model}
    return {
        name: TaskModel(
            plain_model if task.model is None else task.model,
            task.config_path,
            task.key_prefix,
        )
        for name, task in routes.tasks.items()
    }


def task_models_of(runner: Runner) -> dict[str, TaskModel]:
    """Return the model of each of a Runner's tasks, as a config where there is one."""
    model, cfg = unwrapped(runner.model), runner.cfg.get('model')
    if isinstance(model, BaseTTAModel):
        model, cfg = model.module, get_setting(cfg, 'module')
    if cfg is not None and isinstance(model, MultiTaskModel):
        cfg = {}  # the routes have its tasks' configs; under TTA there are no routes
    plain_model = model if cfg is None else cfg
    routes = routes_of(runner.model)
    return task_models(routes, plain_model, runner.cfg.get('data_preprocessor'))


def replacement_of_main(
    main: DatasetEntry, loader: object, run_seed: int, classes: RunClasses
) -> Source:
    """Build the source that a hook has assigned to the loop, in the run's classes."""
    with error_context(main.title), preserve_generators():
        source = parse_source(main.name, loader, MAIN, run_seed)
        # A dataset that has the model's labels already needs no renames.
        is_mapped = getattr(leaves(source.dataset)[0], RENUMBERED, False)
        entry = replace(main, dataset=source.dataset, is_ready=True)
        if is_mapped:
            entry = replace(entry, labels=None, background=None, absent=ALL)
        return measure(replace(source, labels=classes.build(entry).for_model))
