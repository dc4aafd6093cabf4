"""``OmniModel``: hands each batch to the model of its task."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner
from torch import nn

from ..checkpointing.config_changes import as_json_values
from ..compat.distributed import is_data_parallel
from ..compat.runner import is_called_by_inferencer, runner_calling
from ..extension import MultiTaskModel
from ..sources.config_files import dump_again, read_beside, read_for
from ..sources.routes import multi_task_class
from ..sources.train_spec import TrainSpec
from ..utils.context import current_source
from ..utils.errors import (
    USE_OMNI_LOOP,
    ConfigError,
    check_choice,
    check_keys,
    error_context,
)
from ..utils.settings import Settings, without_directives
from .config import (
    OMNI_MODEL_KEYS,
    build_task,
    main_task_name,
    read_tasks,
    scope_of,
    with_changes_in_main_task,
)
from .inherited import without_inherited
from .module_view import ModuleView, key_of, module_dict, move_tensors
from .own_norms import OwnNorms, SourceNorms
from .routes import TaskRoutes
from .starting_weights import StartingWeights, State
from .tasks_hook import TasksHook
from .trained_settings import RECORD
from .tying import Ties


@MODELS.register_module()
class OmniModel(ModuleView, MultiTaskModel, BaseModel):
    """Several whole models, from any toolboxes, that share some of their weights.

    An ``OmniModel`` has the main task's attributes and parameter names. The other
    tasks' unshared parameters are under ``tasks.NAME``.

    Args:
        tasks: Models by name. Each is a config, which may have ``like`` and
            ``load_from``, or a built model.
        shared: Attribute paths. Each task that has a module there keeps its settings,
            and uses the main task's weights.
        routes: The task of each source or set. One that is not listed goes to the task
            of the same name, or else to the main task.
        separate_norm: Sources that keep their own BatchNorm statistics, as tasks do.
        main_task: By default the task named ``'main'``, or else the first.
        data_preprocessor: For tasks of the main task's toolbox that have neither
            ``like`` nor a preprocessor. The Runner passes the config's.
        like_main: Tasks that take the main task's settings at those paths too.
        **changes: Merged over the main task's config.
    """

    routes: TaskRoutes
    weights_at_start: StartingWeights
    _models: Mapping[str, BaseModel]
    ties: Ties
    _source_norms: dict[str, SourceNorms]
    _is_serving: bool

    def __init__(
        self,
        tasks: Settings,
        shared: Sequence[str] = (),
        routes: Mapping[str, str] | None = None,
        separate_norm: Sequence[str] = (),
        main_task: str | None = None,
        data_preprocessor: object = None,
        like_main: Sequence[str] = (),
        **changes: Any,
    ) -> None:
        runner = runner_calling(Runner.build_model)  # for the files beside its config
        with error_context('OmniModel'):
            _refuse_misspelt(changes)
            _refuse_inferencer(tasks)
            cfg = runner.cfg if runner else Config()
            read = partial(read_for, runner) if runner else partial(read_beside, cfg)
            named = dict(
                tasks=tasks, main_task=main_task, data_preprocessor=data_preprocessor
            )
            arguments = without_inherited({**named, **changes}, cfg)
            entries = read_tasks(read, cfg.get('data_preprocessor'), **arguments)
            paths, like_main = (
                _as_names('shared', shared),
                _as_names('like_main', like_main),
            )
            self._assemble(entries, paths, routes, like_main)
            self._separate_norms(_as_names('separate_norm', separate_norm))
        self._attach_state()
        if runner is not None:
            self._prepare_config(runner)

    def _assemble(
        self, entries: Settings, shared: list[str], routes: object, like_main: list[str]
    ) -> None:
        if not isinstance(routes, (Mapping, type(None))):
            raise ConfigError(f'routes is {routes!r}. Give dict(SOURCE=TASK).')
        explicit = without_directives(routes or {})
        main, *others = entries
        for name, task in explicit.items():
            check_choice(f'the task in the route of {name!r}', task, entries)
        for name in like_main:
            check_choice('a task in like_main', name, others)
        built = {name: build_task(name, e, name == main) for name, e in entries.items()}
        models = {name: model for name, (_, model) in built.items()}
        ties = Ties(models, entries, shared, like_main)
        ModuleView.__init__(self, models[main])
        tasks = {name: task for name, (task, _) in built.items()}
        self.keep(
            routes=TaskRoutes(tasks, explicit, ['main', *others, *explicit], shared),
            _models=models,
            ties=ties,
            _source_norms={},
            _is_serving=False,
        )
        if others:
            views = {
                name: ModuleView(models[name], ties.paths[name]) for name in others
            }
            self._attach('tasks', module_dict(views))

    def _separate_norms(self, sources: list[str]) -> None:
        for source in sources:
            task = self.routes.task_of(source)
            # If only its namesake feeds a task, that task's own layers need no copy.
            is_alone = task not in (self.routes.main, *self.routes.given.values())
            within = self.ties.paths[task] if is_alone else ['']
            with error_context(f'separate_norm names {source!r}'):
                self._source_norms[source] = SourceNorms(self._models[task], within)
        self.routes = replace(self.routes, sources=[*self.routes.sources, *sources])

    def _attach_state(self) -> None:
        """Put into the tree what is saved beside the tasks' own weights."""
        by_path: dict[str, OwnNorms] = {}
        groups: Settings = dict(task_norms=self.ties.norms, norms=self._source_norms)
        for name, norms in groups.items():
            if layers := {owner: norms[owner].layers for owner in sorted(norms)}:
                self._attach(name, module_dict(layers))
                by_path.update({f'{name}.{key_of(k)}': v for k, v in norms.items()})
        tasks = self.routes.tasks
        start = StartingWeights(self, tasks, self._models, self.ties, by_path)
        self.keep(weights_at_start=start)
        if start.trained_settings.tasks:
            self._attach(RECORD, start.trained_settings.record)

    def _attach(self, name: str, module: nn.Module) -> None:
        if hasattr(self.origin, name):
            raise ConfigError(
                f'the main task has an attribute {name!r}, a name that is needed here. '
                'Rename it, or make another task the main one.'
            )
        self.add_module(name, module)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self.ties.renew(*self._models)  # SyncBN's conversions end with this call

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        for task in self._models:
            for module in self.ties.modules(task):  # for buffers that are not saved
                move_tensors(module, fn)
        self.ties.renew(*self._models)
        return self

    def _prepare_config(self, runner: Runner) -> None:
        """Adjust the config before the Runner wraps this model and dumps it."""
        cfg, tasks = runner.cfg, self.routes.tasks
        if len(tasks) > 1 and runner.distributed:
            _expect_unused_parameters(cfg)
        if cfg.get('train_cfg'):  # a test needs the sources too, to choose statistics
            self.routes = replace(
                self.routes, sources=TrainSpec.parse(cfg.train_cfg).source_names
            )
        sorted_main = main_task_name(dict.fromkeys(sorted(tasks)), None)
        if multi_task_class(cfg.get('model')):
            model = without_inherited(cfg.model, cfg)  # a dump forgets its bases
            if sorted_main != self.routes.main:
                model['main_task'] = self.routes.main
            if as_json_values(model) != as_json_values(cfg.model):
                cfg.model = model
                dump_again(runner)

    def loop_extension(self, runner: Runner) -> TasksHook:
        return TasksHook.of(runner)

    @staticmethod
    def canonical_config(cfg: Settings) -> Settings:
        # A change of like_main is for the weights' own record to judge.
        return with_changes_in_main_task({k: cfg[k] for k in cfg if k != 'like_main'})

    def take_sources(self, names: Sequence[str]) -> None:
        """Record the training sources, main first, and check them against the tasks."""
        routes = self.routes = replace(self.routes, sources=list(names))
        if (task := routes.task_of(names[0])) != routes.main:
            raise ConfigError(
                f'train_dataloader, named {names[0]!r}, would feed task {task!r}, and '
                f'not the main task {routes.main!r}. Set main_task={task!r}.'
            )
        for task in routes.tasks:
            if routes.main_source(task, names) is None:
                raise ConfigError(
                    f'no source feeds task {task!r}. Add a source named {task!r} to '
                    'train_cfg.sources, or send one there with routes=dict(SOURCE='
                    f'{task!r}). The sources are {", ".join(map(repr, names))}.'
                )
        with error_context('separate_norm'):
            check_keys('source', self._source_norms, names)

    @property
    def tells_sources_apart(self) -> bool:
        return len(self._models) > 1 or bool(self._source_norms)

    def stand_ins(self) -> Mapping[nn.Module, Sequence[nn.Module]]:
        found = defaultdict(list)
        for task in self._models:
            for layer, main_layer in self.ties.layers(task):
                found[main_layer].append(layer)
        return found

    def statistics_of(self, name: str | None) -> str | None:
        """Return the source or task whose own statistics serve ``name``, if any."""
        if (source := self.routes.source_of(name)) in self._source_norms:
            return source
        task = self.routes.task_of(name)
        return task if task in self.ties.norms else None

    def model_for(self, name: str | None) -> Any:
        """Return the model of the task that a source or a set goes to."""
        return self._models[self.routes.task_of(name)]

    @property
    def task_models(self) -> Mapping[str, BaseModel]:
        return self._models

    @contextmanager
    def serving(self, name: str | None) -> Iterator[None]:
        was_serving, self._is_serving = self._is_serving, True
        with ExitStack() as stack:
            stack.callback(setattr, self, '_is_serving', was_serving)
            if not was_serving:
                task = self.routes.task_of(name)
                self.ties.renew(task)
                scope = self.routes.tasks[task].scope
                if scope != scope_of(None):
                    stack.enter_context(DefaultScope.overwrite_default_scope(scope))
                if norms := self._source_norms.get(self.routes.source_of(name) or ''):
                    stack.enter_context(norms.in_use())
            yield

    def _call(self, method: str, *args: object, **kwargs: object) -> Any:
        name = current_source()
        with self.serving(name):
            return getattr(self.model_for(name), method)(*args, **kwargs)

    @property
    def data_preprocessor(self) -> Any:
        """The current source's preprocessor, which DDP's wrapper calls by itself."""
        return self.model_for(current_source()).data_preprocessor

    def forward(self, *args: object, **kwargs: object) -> Any:
        if kwargs.get('mode') == 'loss' and self.training:
            self._check_has_source()
        return self._call('__call__', *args, **kwargs)

    def train_step(self, data: object, optim_wrapper: OptimWrapper) -> Any:
        self._check_has_source()
        return self._call('train_step', data, optim_wrapper)

    def val_step(self, data: object) -> Any:
        return self._call('val_step', data)

    def test_step(self, data: object) -> Any:
        return self._call('test_step', data)

    def parse_losses(self, losses: Settings) -> Any:
        return self._call('parse_losses', losses)

    def _check_has_source(self) -> None:
        if self.tells_sources_apart and current_source() is None:
            raise ConfigError(
                f'OmniModel (tasks {", ".join(map(repr, self._models))}) was given a '
                f'batch of no source. {USE_OMNI_LOOP}, with a source for each task.'
            )

    def init_weights(self) -> None:
        """Initialise each task by its rules, and tied weights by the main task's."""
        self.weights_at_start.initialise()

    def before_loading(self, state: State, prefix: str) -> None:
        self.weights_at_start.complete(state, prefix)


def _as_names(key: str, value: object) -> list[str]:
    names: Any = [value] if isinstance(value, str) else value or []
    is_list = isinstance(names, (list, tuple))
    if not is_list or not all(isinstance(name, str) for name in names):
        raise ConfigError(f'{key} must be a list of names, but is {value!r}.')
    return list(names)


def _refuse_misspelt(changes: Settings) -> None:
    """Refuse a key that looks like a misspelt argument of ``OmniModel``.

    It would be passed to the main task, which may accept any keyword.
    """
    known = [key for key in OMNI_MODEL_KEYS if key != 'type']
    close = [key for key in changes if difflib.get_close_matches(key, known, 1, 0.8)]
    check_keys('key', close, known)


def _refuse_inferencer(tasks: object) -> None:
    if isinstance(tasks, Mapping) and len(tasks) > 1 and is_called_by_inferencer():
        raise ConfigError(
            "a toolbox's inferencer runs one plain model, and this has several tasks. "
            'Run them all with `omni-predict CONFIG CHECKPOINT IMAGE --out DIR`, or '
            'give the inferencer one task: `omni-export CONFIG CHECKPOINT --task NAME '
            '--out DIR`.'
        )


def _expect_unused_parameters(cfg: Config) -> None:
    """Set ``find_unused_parameters``, where the Runner of ``cfg`` looks for it."""
    if (wrapper := cfg.get('model_wrapper_cfg')) is None:
        cfg.find_unused_parameters = True
        return
    if wrapper.get('static_graph'):
        raise ConfigError(
            'static_graph=True cannot train several tasks, whose steps differ. Remove '
            'it from model_wrapper_cfg.'
        )
    if is_data_parallel(wrapper):
        wrapper['find_unused_parameters'] = True
