"""Writes the lines of config that the messages about tied weights offer."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from mmengine.config import ConfigDict
from torch import nn

from ..sources.like import LIKE
from ..utils.settings import Settings, type_name, without_directives
from .config import build_module, describe_task, scope_of
from .differences import plain_settings, shape_differences

#: Each try builds a module, and more changes would hardly leave it the task's own.
_MOST_CHANGES = 2


def like_main_line(tasks: Collection[str]) -> str:
    """Return the line that gives ``tasks`` the main task's settings."""
    return f"model['like_main'] = {sorted(tasks)!r}"


def line_that_fits(
    task: str, path: str, entries: Settings, models: Mapping[str, nn.Module]
) -> str | None:
    """Return a line that gives a task's module the main task's weights, if one does.

    It takes as few of the main task's settings as it can. It assigns a new entry, since
    the same dict is often a source too.
    """
    main, entry = next(iter(entries)), entries[task]
    key, _, within = path.partition('.')
    if not (own := _config_at(entry, key)):
        return None
    modules = (models[name].get_submodule(key) for name in (task, main))
    options = _main_settings(own, entries[main], key, *modules)
    sizes = range(1, _MOST_CHANGES + 1)
    for changes in (dict(c) for n in sizes for c in itertools.combinations(options, n)):
        with suppress(Exception):  # a toolbox refuses a setting in any way it likes
            module = build_module({**own, **changes}, scope_of(entry))
            pair = module.get_submodule(within), models[main].get_submodule(path)
            if not shape_differences(*pair):
                file = describe_task(task, entry, is_main=False).file
                if not (file and _config_at(file.model, key) == own):
                    replaces = dict(_delete_=True) if LIKE in entry else {}
                    changes = {**replaces, **own, **changes}
                place = f"model['tasks'][{task!r}]"
                return f'{place} = dict({place}, {key}={_as_code(changes)})'
    return None


def _config_at(model: object, key: str) -> dict[str, Any]:
    config = model.get(key) if isinstance(model, Mapping) else None
    return ConfigDict(config).to_dict() if isinstance(config, Mapping) else {}


def _main_settings(
    own: Settings, main_entry: object, key: str, module: nn.Module, main: nn.Module
) -> list[tuple[str, Any]]:
    """List what the task might take from main's module, written out or not."""
    written = without_directives(_config_at(main_entry, key))
    here, there = plain_settings(module), plain_settings(main)
    defaults = {k: v for k, v in there.items() if here.get(k, v) != v}
    return [
        (name, value)
        for name, value in {**defaults, **written}.items()
        if own.get(name) != value and name not in ('init_cfg', 'pretrained')
    ]


def _as_code(value: object) -> str:
    if isinstance(value, Mapping):
        items = (f'{key}={_as_code(item)}' for key, item in value.items())
        return f'dict({", ".join(items)})'
    return repr(type_name(dict(type=value)) if isinstance(value, type) else value)
