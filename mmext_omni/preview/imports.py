"""Reads a config without importing its toolbox, which may be missing or slow."""

from __future__ import annotations

import copy
import importlib
import os
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config
from mmengine.registry import Registry

from ..sources.config_files import find_beside, find_config
from ..utils.errors import ConfigError, describe_error_briefly, error_context
from ..utils.settings import without_directives


def load_config(
    config: str | os.PathLike[str] | Config, options: Mapping[str, Any]
) -> Config:
    """Load a config and apply ``options``, without running its ``custom_imports``."""
    if isinstance(config, Config):
        cfg = copy.deepcopy(config)
    else:
        path = find_config(config)
        with error_context(path):
            cfg = Config.fromfile(path, import_custom_modules=False)
    cfg.merge_from_dict(dict(options))
    return cfg


class ConfigImports:
    """Finds the classes that a config names, and imports a toolbox only if it must."""

    def __init__(self, cfg: Config, notes: list[str]) -> None:
        self._scope = cfg.get('default_scope') or 'mmengine'
        self._cfg, self._notes = cfg, notes
        self._failed_imports: list[str] = []
        self._import_modules_of(cfg)

    def read_config(self, name: str) -> Config:
        """Load the config file that a ``like`` names, and run its imports."""
        cfg = load_config(find_beside(self._cfg, name), {})
        self._import_modules_of(cfg)
        return cfg

    def _import_modules_of(self, cfg: Config) -> None:
        modules = (cfg.get('custom_imports') or {}).get('imports') or []
        for module in [modules] if isinstance(modules, str) else modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                self._failed_imports.append(module)
                reason = describe_error_briefly(error)
                self._notes.append(f'Left out the custom import {module!r}: {reason}')

    def in_scope(self, cfg: object) -> Any:
        """Return ``cfg`` with the config's default scope, unless it names another."""
        return {'_scope_': self._scope, **cfg} if isinstance(cfg, Mapping) else cfg

    def resolve(self, cfg: object, registry: Registry) -> Any:
        """Return ``cfg``, with a scope only if mmengine lacks its type.

        A scope makes the registry import the toolbox.
        """
        if not isinstance(cfg, Mapping):
            return cfg
        kind = cfg.get('type')
        if isinstance(kind, str) and kind not in registry.module_dict:
            return self.in_scope(cfg)
        return without_directives(cfg)

    def require(self, cfg: Mapping[str, Any], registry: Registry) -> Any:
        """Return the class that ``cfg`` names, or say which package is missing."""
        cfg = self.resolve(cfg, registry)
        kind, scope = cfg['type'], cfg.get('_scope_')
        if not isinstance(kind, str):
            return kind
        if scope is None:
            return registry.module_dict[kind]
        package, _, name = kind.rpartition('.')
        missing = list(self._failed_imports)
        trouble = ''
        try:
            with registry.switch_scope_and_registry(scope) as scoped:
                if found := scoped.get(kind):
                    return found
            importlib.import_module(package or scope)
        except Exception as error:
            missing.insert(0, package or scope)
            trouble = f' ({describe_error_briefly(error)})'
        if missing:
            listed = ' or '.join(map(repr, missing))
            raise ConfigError(
                f'{name} needs {listed}, which cannot be imported{trouble}.'
            )
        raise ConfigError(
            f'{kind} is not registered in {scope!r}. Check its spelling, or add its '
            'module to custom_imports.'
        )
