"""Reads the dicts of a config, in whichever form mmengine has left them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

Settings = Mapping[str, Any]
#: The keys that instruct mmengine's config reader, which may leave them behind.
DIRECTIVES = ('_scope_', '_delete_')


def without_directives(cfg: Settings) -> dict[str, Any]:
    """Return a copy of ``cfg`` without its ``DIRECTIVES``."""
    return {key: value for key, value in cfg.items() if key not in DIRECTIVES}


def type_name(cfg: object) -> str:
    """Return the name of the class that a config, or an object, stands for.

    >>> type_name(dict(type='mmext_omni.RatioMix'))  # as in a dumped config
    'RatioMix'
    """
    kind = cfg.get('type') if isinstance(cfg, Mapping) else type(cfg)
    return str(getattr(kind, '__name__', kind)).rpartition('.')[2]


def values_of(key: str, settings: object) -> list[Any]:
    """List every value of ``key``, at any depth of ``settings``."""
    if isinstance(settings, Mapping):
        found = [settings[key]] if key in settings else []
        return found + values_of(key, list(settings.values()))
    if isinstance(settings, (list, tuple)):
        return [value for item in settings for value in values_of(key, item)]
    return []


def to_builtin(value: object) -> Any:
    """Convert an array or a tensor to Python's types. Leave anything else as it is."""
    return value.tolist() if hasattr(value, 'tolist') else value


def fingerprint(settings: object) -> str:
    """Return settings as JSON for a checkpoint. An object counts only by its type."""

    def encode(value: object) -> object:
        if (converted := to_builtin(value)) is not value:
            return converted
        return getattr(value, '__name__', type(value).__name__)

    return json.dumps(settings, sort_keys=True, default=encode)


def same_settings(*fingerprints: str) -> bool:
    """Return whether fingerprints are equal, however they spell their classes."""

    def respell(cfg: dict[str, Any]) -> dict[str, Any]:
        return {**without_directives(cfg), 'type': type_name(cfg)}

    distinct = {repr(json.loads(text, object_hook=respell)) for text in fingerprints}
    return len(distinct) == 1


def keys_in(settings: object) -> set[str]:
    """Return every key, at any depth of ``settings``."""
    if isinstance(settings, Mapping):
        return {*map(str, settings), *keys_in(list(settings.values()))}
    if isinstance(settings, (list, tuple)):
        return {key for item in settings for key in keys_in(item)}
    return set()


def get_setting(owner: object, key: str) -> Any:
    """Return a config's key, or an object's attribute, or else ``None``."""
    if isinstance(owner, Mapping):
        return owner.get(key)
    return getattr(owner, key, None)


def texts_in(settings: object) -> Iterator[str]:
    """Yield every string that is a value, at any depth of ``settings``."""
    if isinstance(settings, (str, os.PathLike)):
        yield str(settings)
    elif isinstance(settings, Mapping):
        yield from texts_in(list(settings.values()))
    elif isinstance(settings, (list, tuple)):
        for item in settings:
            yield from texts_in(item)
