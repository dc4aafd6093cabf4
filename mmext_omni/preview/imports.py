"""Reads a config whose toolbox may be missing, or too slow to import in vain."""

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
    """The config with ``options`` applied, and its ``custom_imports`` not yet run."""
    if isinstance(config, Config):
        cfg = copy.deepcopy(config)
    else:
        with error_context(path := find_config(config)):
            cfg = Config.fromfile(path, import_custom_modules=False)
    cfg.merge_from_dict(dict(options))
    return cfg


class ConfigImports:
    """The packages that a config's names come from, besides mmengine."""

    def __init__(self, cfg: Config, notes: list[str]) -> None:
        self._scope = cfg.get('default_scope') or 'mmengine'
        self._cfg, self._notes = cfg, notes
        self._failed_imports: list[str] = []
        self._import_modules_of(cfg)

    def read_config(self, name: str) -> Config:
        """The config file that a ``like`` names."""
        self._import_modules_of(cfg := load_config(find_beside(self._cfg, name), {}))
        return cfg

    def _import_modules_of(self, cfg: Config) -> None:
        modules = (cfg.get('custom_imports') or {}).get('imports') or []
        for module in [modules] if isinstance(modules, str) else modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                self._failed_imports.append(module)
                self._notes.append(
                    f'Left out the custom import {module!r}: {describe_error_briefly(error)}'
                )

    def in_scope(self, cfg: object) -> Any:
        """``cfg``, to be built among the toolbox's names."""
        return {'_scope_': self._scope, **cfg} if isinstance(cfg, Mapping) else cfg

    def resolve(self, cfg: object, registry: Registry) -> Any:
        """``in_scope``, unless mmengine has the type and the import can be spared."""
        if not isinstance(cfg, Mapping):
            return cfg
        kind = cfg.get('type')
        if isinstance(kind, str) and kind not in registry.module_dict:
            return self.in_scope(cfg)
        return without_directives(cfg)

    def require(self, cfg: Mapping[str, Any], registry: Registry) -> Any:
        """The class of ``cfg``, or an error that names the package that is missing."""
        cfg = self.resolve(cfg, registry)
        kind, scope = cfg['type'], cfg.get('_scope_')
        if not isinstance(kind, str):
            return kind
        if scope is None:
            return registry.module_dict[kind]
        package, _, name = kind.rpartition('.')
        missing, trouble = list(self._failed_imports), ''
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
