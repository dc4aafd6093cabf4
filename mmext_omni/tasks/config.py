"""Reads the entries of ``OmniModel.tasks``, and builds a whole model from each."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from mmengine.model import BaseModel
from mmengine.registry import MODELS, DefaultScope

from ..compat.config import check_installed, merged
from ..sources.like import LIKE, LikeResolver
from ..sources.names import check_name
from ..sources.routes import Task, multi_task_class
from ..utils.errors import ConfigError, check_choice, error_context
from ..utils.hashing import derive_key
from ..utils.seeding import fork_generators
from ..utils.settings import Settings, without_directives
from .module_view import key_of
from .routes import TaskRoutes

#: The key under which an entry with ``like`` keeps the config that it copies.
_FILE = '_file_'
#: The keys of an entry that are not arguments of its model.
_NOT_THE_MODELS = (LIKE, _FILE, 'load_from', '_scope_', '_delete_')
#: The arguments of ``OmniModel`` that are not about reading its tasks.
_OTHER_ARGUMENTS = ('shared', 'routes', 'separate_norm', 'like_main')
#: The keys that ``OmniModel`` takes itself. Any other key changes its main task.
OMNI_MODEL_KEYS = ('type', 'tasks', 'main_task', *_OTHER_ARGUMENTS)


class _TaskLikeResolver(LikeResolver):
    def _is_copy(self, entry: Settings) -> bool:
        return 'like' in entry

    def _from_file(self, cfg: Config) -> Settings:
        if not cfg.get('model'):
            raise ConfigError('it has no model to copy. Name a config that has.')
        model = _with_preprocessor(cfg.model, cfg.get('data_preprocessor'))
        return {**model, _FILE: cfg, 'load_from': cfg.get('load_from')}

    def _to_copy(self, entry: object) -> Settings:
        if not isinstance(entry, Mapping):
            raise ConfigError('like cannot copy a built model. Write this task out.')
        return {key: value for key, value in entry.items() if key != 'load_from'}

    def _merge(self, changes: Settings, base: Settings) -> dict[str, Any]:
        return merged(changes, base)

    def _dataset_of(self, entry: Settings) -> None:
        return None


def main_task_name(tasks: Settings, main_task: str | None) -> str:
    """Return ``main_task``, or else ``'main'`` if that is a task, or else the first."""
    return main_task or ('main' if 'main' in tasks else next(iter(tasks), ''))


def with_changes_in_main_task(model: Settings) -> Settings:
    """Move the keys of an ``OmniModel`` that change its main task into that task."""
    tasks = model.get('tasks')
    if not isinstance(tasks, Mapping):
        return model
    main = main_task_name(tasks, model.get('main_task'))
    kept = {k: v for k, v in model.items() if k in OMNI_MODEL_KEYS and k != 'main_task'}
    changes = {k: v for k, v in model.items() if k not in OMNI_MODEL_KEYS}
    if not isinstance(tasks.get(main), Mapping):
        return {**kept, **changes}
    return dict(kept, tasks={**tasks, main: merged(changes, tasks[main])})


def read_tasks(
    read_config: Callable[[str], Config],
    top_level: object,
    /,
    tasks: object = None,
    main_task: str | None = None,
    data_preprocessor: object = None,
    **changes: object,
) -> dict[str, Any]:
    """Return each task's full entry by name, with the main task first.

    The others are sorted, so that a dumped config gives the same parameter order.
    ``top_level`` is the ``data_preprocessor`` that the config has beside its model.
    """
    by_name = without_directives(tasks) if isinstance(tasks, Mapping) else {}
    by_name = {name: entry for name, entry in by_name.items() if entry is not None}
    if not by_name:
        raise ConfigError(
            f'tasks is {tasks!r}. Give models by name, as in '
            "tasks=dict(main=_base_.model, seg=dict(like='seg.py'))."
        )
    for name in by_name:
        check_name(name, {})
    main = main_task_name(by_name, main_task)
    check_choice('main_task', main, by_name)
    entries = {name: by_name[name] for name in (main, *sorted(by_name))}
    main_entry = entries[main] if isinstance(entries[main], Mapping) else {}
    has_preprocessor = bool(main_entry.keys() & {'like', 'data_preprocessor'})
    if has_preprocessor and data_preprocessor not in (None, top_level):
        changes['data_preprocessor'] = data_preprocessor
        data_preprocessor = top_level
    if changes:
        entries[main] = _changed(entries[main], changes)
    for name, entry in entries.items():
        is_written_out = isinstance(entry, Mapping) and 'like' not in entry
        if is_written_out and scope_of(entry) == scope_of(entries[main]):
            entries[name] = _with_preprocessor(entry, data_preprocessor)

    likes = _TaskLikeResolver(entries, read_config)
    resolved = {}
    for name, entry in entries.items():
        with error_context(f'task {name!r}'):
            resolved[name] = likes.resolve(entry, (name,))
    return resolved


def _changed(main: object, changes: Settings) -> Settings:
    if not isinstance(main, Mapping):
        raise ConfigError(f'{", ".join(changes)} cannot change a built main task.')
    return merged(changes, main)


def resolve_task_likes(
    model: Settings, read_config: Callable[[str], Config], top_level: object
) -> Settings:
    """Return a model's config in a form whose building reads no other config."""
    if not multi_task_class(model):
        return model
    kept = {
        k: v for k, v in model.items() if k in ('type', '_scope_', *_OTHER_ARGUMENTS)
    }
    rest = {
        key: value
        for key, value in without_directives(model).items()
        if key not in kept
    }
    rest.setdefault('data_preprocessor', top_level)
    tasks = read_tasks(read_config, top_level, **rest)
    return dict(kept, tasks=tasks, main_task=next(iter(tasks)))


def _with_preprocessor(model: Settings, preprocessor: object) -> Settings:
    """Add a top-level ``data_preprocessor`` to a model's config, as the Runner does."""
    return (
        model if preprocessor is None else {'data_preprocessor': preprocessor, **model}
    )


def scope_of(entry: object) -> str | None:
    """Return the scope that an entry names, or else the current scope."""
    if isinstance(entry, Mapping) and entry.get('_scope_'):
        return entry['_scope_']
    current = DefaultScope.get_current_instance()
    return current.scope_name if current and current.scope_name else 'mmengine'


def model_config(entry: Settings) -> ConfigDict:
    """Return a task's entry as the ``model`` of a plain config."""
    kept = {key: value for key, value in entry.items() if key not in _NOT_THE_MODELS}
    return ConfigDict(copy.deepcopy(kept))


def describe_task(name: str, entry: object, is_main: bool) -> Task:
    """Return what an entry of ``tasks`` says, without building it."""
    settings = entry if isinstance(entry, Mapping) else {}
    return Task(
        scope=scope_of(entry),
        file=settings.get(_FILE),
        load_from=settings.get('load_from'),
        like=settings.get(LIKE, {}).get('like'),
        model={k: v for k, v in settings.items() if k not in _NOT_THE_MODELS} or entry,
        config_path=() if is_main else ('tasks', name),
        key_prefix='' if is_main else f'tasks.{key_of(name)}.',
    )


def routes_of_config(model: Settings) -> TaskRoutes:
    """Return the routes of an ``OmniModel`` whose config is ``resolve_task_likes``."""
    tasks = {
        name: describe_task(name, entry, name == model['main_task'])
        for name, entry in model['tasks'].items()
    }
    shared = model.get('shared') or ()
    paths = [shared] if isinstance(shared, str) else shared
    return TaskRoutes(
        tasks, without_directives(model.get('routes') or {}), shared=paths
    )


def build_task(name: str, entry: object, is_main: bool) -> tuple[Task, BaseModel]:
    """Build a task's model. Only the main task draws from the global generators."""
    settings = entry if isinstance(entry, Mapping) else {}
    task = describe_task(name, entry, is_main)
    with (
        error_context(f'task {name!r}'),
        nullcontext() if is_main else task_generators(name),
    ):
        if multi_task_class(entry):
            raise ConfigError("it is an OmniModel itself. List that one's tasks here.")
        if 'loss_weight' in settings:
            raise ConfigError(
                'loss_weight belongs to a source. Move it to train_cfg.sources, or to '
                'train_dataloader.'
            )
        model = build_module(settings, task.scope) if 'type' in settings else entry
        if not isinstance(model, BaseModel):
            raise ConfigError(
                f'it is a {type(model).__name__}, and not a BaseModel. Give the config '
                "of a whole model, with its type, or dict(like='config.py')."
            )
    return task, model


def task_generators(name: str) -> AbstractContextManager[None]:
    """Fork the random generators, and seed them for the task ``name``.

    A task's initial weights then do not depend on which other tasks there are.
    """
    return fork_generators(derive_key(torch.initial_seed(), 'task', name))


def build_module(entry: Settings, scope: str | None) -> Any:
    """Build a task's entry, or a part of it, in the scope of its toolbox."""
    check_installed(scope)
    with DefaultScope.overwrite_default_scope(scope):
        return MODELS.build(model_config(entry))
