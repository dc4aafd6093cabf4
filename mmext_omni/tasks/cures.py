"""Writes the lines of config that the messages about tied weights offer."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from mmengine.config import ConfigDict
from torch import nn

from ..sources.like import LIKE
from ..utils.settings import Settings, type_name, without_directives
from .config import build_module, describe_task, scope_of
from .differences import shape_differences

#: Each try builds a module, and more changes would hardly leave it the task's own.
_MOST_CHANGES = 2


def like_main_line(tasks: Collection[str]) -> str:
    """Return the line that gives ``tasks`` the main task's settings."""
    return f"model['like_main'] = {sorted(tasks)!r}"


def line_that_fits(
    task: str,
    path: str,
    entries: Settings,
    main_module: nn.Module,
    like_main: Collection[str],
) -> str:
    """Return a line after which a task's module has the weights of ``main_module``.

    It takes as few of the main task's settings as it can. It assigns a new entry, since
    the same dict is often a source too.
    """
    entry, main_entry = entries[task], next(iter(entries.values()))
    key, _, within = path.partition('.')
    own, mains = _config_at(entry, key), _config_at(main_entry, key)
    for changes in _fewest_changes_first(own, mains):
        with suppress(Exception):  # a toolbox refuses a setting in any way it likes
            module = build_module({**own, **changes}, scope_of(entry))
            if not shape_differences(module.get_submodule(within), main_module):
                file = describe_task(task, entry, is_main=False).file
                if not (file and _config_at(file.model, key) == own):
                    replaces = dict(_delete_=True) if LIKE in entry else {}
                    changes = {**replaces, **own, **changes}
                place = f"model['tasks'][{task!r}]"
                return f'{place} = dict({place}, {key}={_as_code(changes)})'
    return like_main_line([*like_main, task])


def _config_at(model: object, key: str) -> dict[str, Any]:
    config = model.get(key) if isinstance(model, Mapping) else None
    return ConfigDict(config).to_dict() if isinstance(config, Mapping) else {}


def _fewest_changes_first(own: Settings, mains: Settings) -> Iterator[dict[str, Any]]:
    differing = [
        (key, value)
        for key, value in without_directives(mains).items()
        if own and own.get(key) != value and key not in ('init_cfg', 'pretrained')
    ]
    for count in range(1, _MOST_CHANGES + 1):
        yield from map(dict, itertools.combinations(differing, count))


def _as_code(value: object) -> str:
    if isinstance(value, Mapping):
        items = (f'{key}={_as_code(item)}' for key, item in value.items())
        return f'dict({", ".join(items)})'
    return repr(type_name(dict(type=value)) if isinstance(value, type) else value)
