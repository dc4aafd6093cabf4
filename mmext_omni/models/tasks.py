"""From the entries of ``OmniModel.tasks`` to whole models."""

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
from ..errors import ConfigError, blame, check_choice
from ..hashing import derive_key
from ..seeding import seeded_apart
from ..settings import Settings, arguments, type_name
from ..sources.like import LIKE, Likes
from ..sources.names import check_name
from ..sources.routes import Task

#: Under this key a copy keeps the config that it came from.
_FILE = '_file_'
#: The keys of an entry that are not its model's.
_NOT_THE_MODELS = (LIKE, _FILE, 'load_from', '_scope_', '_delete_')
#: The arguments of ``OmniModel`` that are not about reading its tasks.
OTHER_ARGUMENTS = ('shared', 'routes', 'separate_norm')


def is_omni_model(cfg: object) -> bool:
    """Whether a model's config is one of several tasks."""
    return isinstance(cfg, Mapping) and type_name(cfg) == 'OmniModel'


class _TaskLikes(Likes):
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

    def _merge(self, own: Settings, base: Settings) -> dict[str, Any]:
        return merged(own, base)

    def _dataset_of(self, entry: Settings) -> None:
        return None


def read_tasks(
    read_config: Callable[[str], Config],
    top_level: object,
    /,
    tasks: object = None,
    main_task: str | None = None,
    data_preprocessor: object = None,
    **changes: object,
) -> dict[str, Any]:
    """Each task's entry in full, by name, with the main task first.

    The others are sorted, as in a dumped config, which so has the same parameter order.
    ``top_level`` is the ``data_preprocessor`` that the config has beside its model.
    """
    given = arguments(tasks) if isinstance(tasks, Mapping) else {}
    if not (given := {name: one for name, one in given.items() if one is not None}):
        raise ConfigError(
            f'tasks is {tasks!r}. Give models by name, as in '
            "tasks=dict(main=_base_.model, seg=dict(like='seg.py'))."
        )
    for name in given:
        check_name(name, {})
    main = main_task or ('main' if 'main' in given else next(iter(given)))
    check_choice('main_task', main, given)
    entries = {name: given[name] for name in (main, *sorted(given))}
    mains = entries[main] if isinstance(entries[main], Mapping) else {}
    has_own = bool(mains.keys() & {'like', 'data_preprocessor'})
    if has_own and data_preprocessor not in (None, top_level):
        changes['data_preprocessor'], data_preprocessor = data_preprocessor, top_level
    entries[main] = _changed(entries[main], changes) if changes else entries[main]
    for name, entry in entries.items():
        is_written_out = isinstance(entry, Mapping) and 'like' not in entry
        if is_written_out and scope_of(entry) == scope_of(entries[main]):
            entries[name] = _with_preprocessor(entry, data_preprocessor)

    likes, resolved = _TaskLikes(entries, read_config), {}
    for name, entry in entries.items():
        with blame(f'task {name!r}'):
            resolved[name] = likes.resolve(entry, (name,))
    return resolved


def _changed(main: object, changes: Settings) -> Settings:
    if not isinstance(main, Mapping):
        raise ConfigError(f'{", ".join(changes)} cannot change a built main task.')
    return merged(changes, main)


def spelled_out(
    model: Settings, read_config: Callable[[str], Config], top_level: object
) -> Settings:
    """The config of any model, such that building it reads no other config."""
    if not is_omni_model(model):
        return model
    kept = {
        k: v for k, v in model.items() if k in ('type', '_scope_', *OTHER_ARGUMENTS)
    }
    rest = {key: value for key, value in arguments(model).items() if key not in kept}
    rest.setdefault('data_preprocessor', top_level)
    tasks = read_tasks(read_config, top_level, **rest)
    return dict(kept, tasks=tasks, main_task=next(iter(tasks)))


def _with_preprocessor(model: Settings, preprocessor: object) -> Settings:
    """As the Runner hands a config's own ``data_preprocessor`` to its model."""
    return (
        model if preprocessor is None else {'data_preprocessor': preprocessor, **model}
    )


def scope_of(entry: object) -> str | None:
    """The scope that an entry names, or else the one in effect."""
    named = entry.get('_scope_') if isinstance(entry, Mapping) else None
    current = DefaultScope.get_current_instance()
    return named or (current and current.scope_name) or 'mmengine'


def model_config(entry: Settings) -> ConfigDict:
    """What the Runner of a plain config would be given as ``model``."""
    kept = {key: value for key, value in entry.items() if key not in _NOT_THE_MODELS}
    return ConfigDict(copy.deepcopy(kept))


def describe_task(entry: object) -> Task:
    """Return what an entry of ``tasks`` says, without building it."""
    settings = entry if isinstance(entry, Mapping) else {}
    like = settings.get(LIKE, {}).get('like')
    model = {k: v for k, v in settings.items() if k not in _NOT_THE_MODELS} or entry
    return Task(
        scope_of(entry), settings.get(_FILE), settings.get('load_from'), like, model
    )


def build_task(name: str, entry: object, is_main: bool) -> tuple[Task, BaseModel]:
    """A task and its model. Only the main one draws from the global generators."""
    settings, task = entry if isinstance(entry, Mapping) else {}, describe_task(entry)
    with blame(f'task {name!r}'), nullcontext() if is_main else own_generators(name):
        if is_omni_model(entry):
            raise ConfigError("it is an OmniModel itself. List that one's tasks here.")
        if 'loss_weight' in settings:
            raise ConfigError(
                'loss_weight belongs to a source. Move it to train_cfg.sources, or to '
                'train_dataloader.'
            )
        model = _build(settings, task.scope) if 'type' in settings else entry
        if not isinstance(model, BaseModel):
            raise ConfigError(
                f'it is a {type(model).__name__}, and not a BaseModel. Give the config '
                "of a whole model, with its type, or dict(like='config.py')."
            )
    return task, model


def own_generators(name: str) -> AbstractContextManager[None]:
    """So that a task's initial weights do not depend on which others there are."""
    return seeded_apart(derive_key(torch.initial_seed(), 'task', name))


def _build(entry: Settings, scope: str | None) -> Any:
    check_installed(scope)
    with DefaultScope.overwrite_default_scope(scope):
        return MODELS.build(model_config(entry))
