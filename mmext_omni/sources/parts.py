"""Builds the parts that a dataloader dict names."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from mmengine.registry import FUNCTIONS

from ..errors import ConfigError
from ..settings import arguments


def build_function(function: object) -> Any:
    """The function of ``dict(type=..., **arguments)``, or of a dump's dotted path."""
    if not isinstance(function, (Mapping, str)):
        return function
    given = dict(type=function) if isinstance(function, str) else arguments(function)
    name = given.pop('type', None)
    found = FUNCTIONS.get(name) if isinstance(name, str) else name
    if not callable(found):
        raise ConfigError(
            f'found no function {name!r}. Register it in FUNCTIONS, or give its '
            'dotted path.'
        )
    return partial(found, **given)


def ready_loader(entry: object) -> Iterable[Any]:
    """A loader given as it is, as a function, or as ``dict(type=function, ...)``."""
    names_nothing = isinstance(entry, str) and FUNCTIONS.get(entry) is None
    loader = entry if names_nothing else build_function(entry)
    if callable(loader) and not isinstance(loader, Iterable):
        loader = loader()
    if not isinstance(loader, Iterable) or isinstance(loader, (str, Mapping)):
        raise ConfigError(
            f'it is {loader!r}. Give a dataloader dict, or a function that returns a '
            'loader.'
        )
    return loader


def has_loss_weight(entry: object) -> bool:
    """Whether a source has that key, and not for its loader's function."""
    if not isinstance(entry, Mapping) or 'loss_weight' not in entry:
        return False
    function = build_function(dict(type=entry['type'])) if 'type' in entry else None
    return not function or 'loss_weight' not in inspect.signature(function).parameters
