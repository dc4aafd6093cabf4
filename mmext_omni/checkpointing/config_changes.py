"""Describes a run's config in plain values, and lists how two configs differ."""

from __future__ import annotations

import filecmp
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import Tensor
from torch.optim import Optimizer

from ..compat.config import UNREADABLE, read_dump
from ..compat.runner import given_settings
from ..sources.config_files import is_config_file
from ..sources.routes import Routes, multi_task_class, routes_of
from ..sources.train_spec import KEYS_IGNORED_ON_RESUME
from ..state.format import peek_state
from ..utils.settings import Settings, to_builtin, type_name, without_directives

#: The keys of a config that bear on what a run trains, and on how it is scored.
SECTIONS = (
    'model',
    'data_preprocessor',
    'optim_wrapper',
    'param_scheduler',
    'auto_scale_lr',
    'train_cfg',
    'train_dataloader',
    'val_cfg',
    'val_dataloader',
    'val_evaluator',
    'default_hooks',
    'custom_hooks',
)
#: Not changes: these say how to resume, or are written into the config as a run starts.
_IGNORED_PATHS = {
    'val_cfg.source_order',
    'val_cfg.type',
    *(f'train_cfg.{key}' for key in KEYS_IGNORED_ON_RESUME),
}
_MODEL_SECTIONS = ('model', 'data_preprocessor')
_MOST_CHARACTERS = 80
_MOST_VALUES = 1000


class Change(NamedTuple):
    """A changed setting, by its dotted path. A value is ``None`` if it is not set."""

    path: str
    old: Any
    new: Any

    def is_under(self, *paths: str) -> bool:
        """Return whether this changes any of ``paths``, or a setting inside them."""
        changed = f'{self.path}.'
        return any(
            changed.startswith(f'{path}.') or f'{path}.'.startswith(changed)
            for path in paths
        )

    @property
    def moves_data(self) -> bool:
        """Whether the change may only move the same files to another folder."""
        if not (isinstance(self.old, str) and isinstance(self.new, str)):
            return False
        if os.path.isfile(self.old) and os.path.isfile(self.new):
            return filecmp.cmp(self.old, self.new, shallow=False)
        names = {os.path.basename(path.rstrip('/')) for path in (self.old, self.new)}
        is_path = self.path.endswith(('root', '_dir')) or '.data_prefix' in self.path
        return is_path or len(names) == 1

    @property
    def alters_model(self) -> bool:
        """Whether the same weights may now compute something else."""
        keys = self.path.split('.')
        is_moved = keys[-1] == 'like' and self.moves_data
        is_initialization = bool({'init_cfg', 'pretrained', 'load_from'} & set(keys))
        return keys[0] in (*_MODEL_SECTIONS, 'task_files') and not (
            is_moved or is_initialization
        )

    def __str__(self) -> str:
        old, new = (_shortened(repr(value)) for value in (self.old, self.new))
        return f'{self.path} went from {old} to {new}'


def given_config(runner: Runner) -> dict[str, Any]:
    """Describe what a Runner was given. Call it before the optimizer is built."""
    if runner.cfg.get('model'):
        return config_as_json(runner.cfg, routes_of(runner.model))
    return as_json_values(given_settings(runner))


def config_as_json(cfg: Config, routes: Routes | None = None) -> dict[str, Any]:
    """Describe a config's ``SECTIONS``, and the files in its tasks' ``like``."""
    sections = _described_sections(cfg.to_dict())
    tasks = routes.tasks if routes else {}
    if files := {name: task.file for name, task in tasks.items() if task.file}:
        sections['task_files'] = {
            name: as_json_values({key: file.get(key) for key in _MODEL_SECTIONS})
            for name, file in files.items()
        }
    return sections


def task_files(routes: Routes) -> dict[str, str]:
    """Dump each config file in a task's ``like``, under each path that names it."""
    dumps = {}
    for task in routes.tasks.values():
        if task.file and task.like and is_config_file(task.like):
            text = Config(task.file.to_dict(), format_python_code=False).pretty_text
            dumps[task.like] = dumps[os.path.relpath(task.file.filename)] = text
    return dumps


def stored_config(checkpoint: Settings) -> dict[str, Any]:
    """Return ``given_config`` of a checkpoint's run, as far as it is stored."""
    if stored := peek_state(checkpoint, 'config'):
        return dict(stored['given'])
    cfg = read_dump((checkpoint.get('meta') or {}).get('cfg'))
    return _described_sections(cfg) if 'model' in cfg else {}


def _described_sections(cfg: Settings) -> dict[str, Any]:
    known = [key for key in SECTIONS if cfg.get(key) is not UNREADABLE]
    sections = as_json_values({key: cfg.get(key) for key in known})
    model = sections.get('model')
    if kind := multi_task_class(model):
        sections['model'] = as_json_values(kind.canonical_config(model))
    return sections


def as_json_values(value: Any) -> Any:
    """Return settings in JSON's types. An object becomes the name of its class.

    >>> as_json_values(dict(type='mmdet.X', _delete_=True, size=(1, 2), model=object()))
    {'type': 'X', 'size': [1, 2], 'model': 'object'}
    """
    if isinstance(value, OptimWrapper) and hasattr(value, 'optimizer'):
        value = dict(optimizer=value.optimizer)
    elif isinstance(value, Optimizer):
        value = dict(value.defaults, type=type(value))
    if (
        isinstance(value, (np.ndarray, Tensor))
        and math.prod(value.shape) > _MOST_VALUES
    ):
        return f'an array of shape {tuple(value.shape)}'
    value = os.fspath(value) if isinstance(value, os.PathLike) else to_builtin(value)
    if isinstance(value, Mapping):
        items = {
            str(key): as_json_values(item)
            for key, item in without_directives(value).items()
        }
        return dict(items, type=type_name(value)) if value.get('type') else items
    if isinstance(value, (list, tuple)) and len(value) > _MOST_VALUES:
        simple = repr([item for item in value if isinstance(item, (str, int, float))])
        return f'{len(value):,} values, checksum {zlib.crc32(simple.encode()):x}'
    if isinstance(value, (list, tuple)):
        return [as_json_values(item) for item in value]
    if isinstance(value, (str, int, float, type(None))):
        return value
    return getattr(value, '__name__', type(value).__name__)


def changes_between(old: Settings, new: Settings) -> list[Change]:
    """List the settings that differ, in the sections that both configs have.

    >>> print(*changes_between(dict(a=dict(b=[1, 2])), dict(a=dict(b=[1, 3]), c=0)))
    a.b went from [1, 2] to [1, 3]
    """
    by_section = (_changes(key, old[key], new[key]) for key in new if key in old)
    return [
        change
        for section in by_section
        for change in section
        if change.path not in _IGNORED_PATHS
    ]


def _changes(path: str, old: Any, new: Any) -> Iterator[Change]:
    pair = old, new
    if all(isinstance(value, dict) for value in pair):
        for key in sorted({*old, *new}):
            yield from _changes(f'{path}.{key}', old.get(key), new.get(key))
    elif all(map(_is_list_of_configs, pair)) and len(old) == len(new):
        for number, items in enumerate(zip(old, new)):
            yield from _changes(f'{path}.{number}', *items)
    elif old != new and repr(old) != repr(new):  # NaN equals nothing
        yield Change(path, old, new)


def _is_list_of_configs(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _shortened(text: str) -> str:
    return (
        text if len(text) <= _MOST_CHARACTERS else f'{text[: _MOST_CHARACTERS - 3]}...'
    )
