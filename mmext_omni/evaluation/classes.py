"""Reads the classes of a whole config, so that every program refuses the same ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.runner import Runner

from ..compat.loops import loop_class
from ..compat.runner import given_dataloader, given_evaluator, given_loop
from ..errors import ConfigError, blame, is_number
from ..labels.entry import Entry
from ..labels.model import TaskModel
from ..labels.run import RunClasses
from ..labels.training import Access, Training
from ..settings import Settings, keys_in, setting, values_of
from ..sources.config_files import read_for
from ..sources.labelled import describe_labels, describe_sources, task_models_of
from ..sources.names import name_entries
from ..sources.parse import is_dataloader_dict
from ..sources.routes import Routes, routes_of
from ..toolboxes.mmpose.metrics import CONVERTERS
from .like import SetLikes, with_label_keys
from .sets import RESERVED_NAMES, SetsLoop, title_of

STAGES = ('val', 'test')


class Stage(NamedTuple):
    """What a config gives for validation, or for the test."""

    loop: Any
    dataloader: Any
    evaluator: Any

    @property
    def main(self) -> dict[str, Any]:
        """The entry of its stock set."""
        return dict(dataloader=self.dataloader, evaluator=self.evaluator)


@dataclass(frozen=True)
class RunConfig:
    """The parts of a config, besides its training sources, that bear on its classes.

    Args:
        routes, models: Those of its model's tasks.
        stages: Those of ``'val'`` and ``'test'`` that it has.
        read_config: Loads a config file by the name that ``like`` gives.
        scope: Its ``default_scope``, if that is not in effect.
    """

    routes: Routes
    models: Mapping[str, TaskModel]
    stages: Mapping[str, Stage]
    read_config: Callable[[str], Config]
    scope: str | None = None

    @classmethod
    def of(cls, runner: Runner) -> RunConfig:
        """Return that of a Runner."""
        parts = given_loop, given_dataloader, given_evaluator
        stages = {s: Stage(*(part(runner, s) for part in parts)) for s in STAGES}
        given = {
            name: stage for name, stage in stages.items() if stage.loop is not None
        }
        read = partial(read_for, runner)
        return cls(routes_of(runner.model), task_models_of(runner), given, read)

    def open_classes(
        self,
        sources: Mapping[str, Any],
        classes: object,
        access: Access,
        ready: Mapping[str, object] | None = None,
        is_omni: bool = True,
    ) -> RunClasses:
        """Return the run's classes, and refuse any source, head or set that misfits.

        Args:
            sources: The training sources by name, with ``like`` resolved.
            classes: ``train_cfg.classes``.
            access: What may be loaded for that.
            ready: The datasets of the sources that are ready loaders.
            is_omni: If ``False``, a stock loop trains, on main's numbers as they are.
        """
        voids = _voids([stage.evaluator for stage in self.stages.values()])
        entries = describe_sources(sources, self.routes, ready or {}, voids)
        if not is_omni:
            entries = [replace(entry, labels='own') for entry in entries]
        training = Training(self.models, self.routes.shared, entries, classes, is_omni)
        run = RunClasses(training, access)
        run.check_sources()
        for name, stage in self.stages.items() if is_omni else ():
            for entry in self.sets_of(name) if isinstance(stage.loop, Mapping) else ():
                run.check_set(entry)
        return run

    def sets_of(self, name: str) -> Iterator[Entry]:
        """Describe the sets of a stage whose loop is not built, main first."""
        stage = self.stages[name]
        yield self.main_set(name)
        if not issubclass(loop_class(stage.loop), SetsLoop):
            return
        order = stage.loop.get('source_order')
        others = name_entries(stage.loop.get('sources'), RESERVED_NAMES, order)
        user = self._user(name)
        likes = SetLikes(stage.main, others, self.read_config, user)
        for set_name, entry in others.items():
            with blame(title_of(set_name)):
                self.routes.check_entry(set_name, entry := likes.complete(entry))
                described = self._describe(set_name, entry, user, stage, is_main=False)
            yield described

    def main_set(self, name: str) -> Entry:
        """Describe the stock set of a stage."""
        stage, user = self.stages[name], self._user(name)
        with blame(title_of(None)):
            return self._describe(None, with_label_keys(stage.main), user, stage, True)

    def _user(self, name: str) -> str:
        """Return the stage whose sets a stage scores: ``omni-test --val`` borrows."""
        return getattr(loop_class(self.stages[name].loop), 'config_stage', name)

    def _describe(
        self, name: str | None, entry: Settings, user: str, stage: Stage, is_main: bool
    ) -> Entry:
        loader = entry['dataloader']
        is_call = isinstance(loader, Mapping) and not is_dataloader_dict(loader)
        dataset = None if is_call else setting(loader, 'dataset')
        described = describe_set(
            name, entry, user, self.routes, stage.main, dataset, is_main
        )
        title = f'{described.title} of {user}_cfg'
        return replace(described, title=title, scope=described.scope or self.scope)


def describe_set(
    name: str | None,
    entry: Settings,
    user: str,
    routes: Routes,
    main: Settings,
    dataset: object,
    is_main: bool,
) -> Entry:
    """Return what a set's entry says of its labels.

    Args:
        name: ``None`` for the stock set, or for that of a hook without a name.
        entry: In full.
        user: ``'val'``, ``'test'`` or ``'hook'``.
        routes: The model's.
        main: The stock set's entry, whose evaluator serves a set that has none.
        dataset: Its config, or the dataset of its ready loader.
        is_main: Whether it is the stock set.
    """
    evaluator, loader = entry.get('evaluator') or main['evaluator'], entry['dataloader']
    if keys_in(evaluator) & set(CONVERTERS) and entry.get('labels') is None:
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
        voids=_voids(evaluator),
    )


def _voids(evaluators: object) -> tuple[int, ...]:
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
        runner: One that has this stage.
        stage: ``'val'`` or ``'test'``.
        classes: The run's.
        runs: Whether the stage is going to run, so that its dataset may be loaded.
    """
    config = RunConfig.of(runner)
    loop, dataloader, evaluator = config.stages[stage]
    if issubclass(loop_class(loop), SetsLoop):
        return False
    if isinstance(dataloader, Mapping) and {'labels', 'compete'} & set(dataloader):
        return True
    entry = config.main_set(stage)
    if not isinstance(loop, Mapping) and hasattr(loop, 'dataloader'):  # no second load
        entry = replace(
            entry, dataset=setting(loop.dataloader, 'dataset'), is_ready=True
        )
    class_map = classes.check_set(entry, runs)
    if class_map is None:
        return False
    # mmdet's class-wise scores have wrong names unless a file's categories are sorted.
    return not class_map.is_as_stock or any(values_of('classwise', evaluator))


def check_stock_loop_is_right(runner: Runner, classes: RunClasses) -> None:
    """Refuse to repeat the scores of a stock validation loop that numbers wrongly."""
    loop = given_loop(runner, 'val')
    if loop is None or isinstance(loop, SetsLoop) or classes.training.is_omni:
        return
    entry = RunConfig.of(runner).main_set('val')
    dataset = setting(getattr(loop, 'dataloader', None), 'dataset')
    class_map = classes.check_set(replace(entry, dataset=dataset, is_ready=True), True)
    if class_map is not None and not class_map.keeps_numbers:
        raise ConfigError(
            'val_dataloader numbers its classes otherwise than train_dataloader, so '
            "its scores would be wrong. Give val_cfg type='OmniValLoop'."
        )
