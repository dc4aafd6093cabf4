"""``OmniModel``: hands each batch to the model of its task."""

from __future__ import annotations

import difflib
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

from ..checkpointing.config_changes import as_json_values
from ..compat.distributed import is_data_parallel
from ..compat.modules import norm_layers
from ..compat.runner import runner_calling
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
from .module_view import ModuleView, module_dict
from .own_norms import SourceNorms
from .routes import TaskRoutes
from .starting_weights import StartingWeights, State
from .tasks_hook import TasksHook
from .tying import SharedModules


@MODELS.register_module()
class OmniModel(ModuleView, MultiTaskModel, BaseModel):
    """Several whole models, from any toolboxes, that share some of their modules.

    An ``OmniModel`` has the main task's attributes and parameter names. The other
    tasks' unshared parameters are under ``tasks.NAME``.

    Args:
        tasks: Models by name. Each is a config, which may have ``like`` and
            ``load_from``, or a built model.
        shared: Attribute paths. The main task's module serves every task that has one.
        routes: The task of each source or set. One that is not listed goes to the task
            of the same name, or else to the main task.
        separate_norm: Sources that keep their own BatchNorm statistics, as tasks do.
        main_task: By default the task named ``'main'``, or else the first.
        data_preprocessor: For tasks of the main task's toolbox that have neither
            ``like`` nor a preprocessor. The Runner passes the config's.
        **changes: Merged over the main task's config.
    """

    routes: TaskRoutes
    weights_at_start: StartingWeights
    _models: Mapping[str, BaseModel]
    _sharing: SharedModules
    _norms: dict[str, SourceNorms]
    _separate_sources: Sequence[str]
    _is_serving: bool

    def __init__(
        self,
        tasks: Settings,
        shared: Sequence[str] = (),
        routes: Mapping[str, str] | None = None,
        separate_norm: Sequence[str] = (),
        main_task: str | None = None,
        data_preprocessor: object = None,
        **changes: Any,
    ) -> None:
        runner = runner_calling(Runner.build_model)  # for the files beside its config
        with error_context('OmniModel'):
            _refuse_misspelt(changes)
            cfg = runner.cfg if runner else Config()
            read = partial(read_for, runner) if runner else partial(read_beside, cfg)
            named = dict(
                tasks=tasks, main_task=main_task, data_preprocessor=data_preprocessor
            )
            arguments = without_inherited({**named, **changes}, cfg)
            entries = read_tasks(read, cfg.get('data_preprocessor'), **arguments)
            self._assemble(entries, _as_names('shared', shared), routes)
            self._separate_norms(_as_names('separate_norm', separate_norm))
        parts = self.routes.tasks, self._models, self._sharing, self._norms
        self.keep(weights_at_start=StartingWeights(self, *parts))
        if runner is not None:
            self._prepare_config(runner)

    def _assemble(self, entries: Settings, shared: list[str], routes: object) -> None:
        if not isinstance(routes, (Mapping, type(None))):
            raise ConfigError(f'routes is {routes!r}. Give dict(SOURCE=TASK).')
        explicit = without_directives(routes or {})
        main, *others = entries
        for name, task in explicit.items():
            check_choice(f'the task in the route of {name!r}', task, entries)
        built = {name: build_task(name, e, name == main) for name, e in entries.items()}
        models = {name: model for name, (_, model) in built.items()}
        sharing = SharedModules(models, shared)
        ModuleView.__init__(self, models[main])
        tasks = {name: task for name, (task, _) in built.items()}
        self.keep(
            routes=TaskRoutes(tasks, explicit, ['main', *others, *explicit], shared),
            _models=models,
            _sharing=sharing,
            _norms={},
            _is_serving=False,
        )
        self._attach(
            'tasks', {n: ModuleView(models[n], sharing.borrowed[n]) for n in others}
        )

    def _separate_norms(self, sources: list[str]) -> None:
        for source in sources:
            task = self.routes.task_of(source)
            # If only its namesake feeds a task, the task's unshared layers need no
            # copy.
            is_alone = (
                task != self.routes.main and task not in self.routes.given.values()
            )
            within = self._sharing.borrowed[task] if is_alone else ['']
            with error_context(f'separate_norm names {source!r}'):
                self._norms[source] = SourceNorms(self._models[task], within)
        self.keep(_separate_sources=sources)
        self.routes = replace(self.routes, sources=[*self.routes.sources, *sources])
        for task, model in self._models.items():
            shared = self._sharing.borrowed[task]
            has_norms = any(norm_layers(model.get_submodule(path)) for path in shared)
            if has_norms and task not in sources:
                self._norms[task] = SourceNorms(model, shared)
        self._attach('norms', {n: self._norms[n].layers for n in sorted(self._norms)})

    def _attach(self, name: str, modules: Settings) -> None:
        if modules and hasattr(self.origin, name):
            raise ConfigError(
                f'the main task has an attribute {name!r}, a name that is needed here. '
                'Rename it, or make another task the main one.'
            )
        if modules:
            self.add_module(name, module_dict(modules))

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
        return with_changes_in_main_task(cfg)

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
            check_keys('source', self._separate_sources, names)

    @property
    def tells_sources_apart(self) -> bool:
        return len(self._models) > 1 or bool(self._norms)

    def borrowed_by(self, task: str) -> Sequence[str]:
        """Return the paths at which ``task`` uses the main task's modules."""
        return self._sharing.borrowed[task]

    def statistics_of(self, name: str | None) -> str | None:
        """Return the source or task whose own statistics serve ``name``, if any."""
        if (source := self.routes.source_of(name)) in self._separate_sources:
            return source
        task = self.routes.task_of(name)
        is_of_task = task in self._norms and self.routes.task_of(task) == task
        return task if is_of_task and task != self.routes.main else None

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
                self._sharing.relink(task)
                scope = self.routes.tasks[task].scope
                if scope != scope_of(None):
                    stack.enter_context(DefaultScope.overwrite_default_scope(scope))
                if owner := self.statistics_of(name):
                    stack.enter_context(self._norms[owner].in_use())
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
        """Initialise each task by its rules, and shared modules by the main task's."""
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
