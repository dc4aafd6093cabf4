"""The private rules by which mmengine finds, merges, dumps and formats configs."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import keyword
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from types import ModuleType
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.config import config as config_module
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.registry import DATASETS

from ..utils.errors import ConfigError
from ..utils.patching import overriding
from ..utils.settings import Settings

#: What ``read_dump`` gives for a value that held an object.
UNREADABLE = object()


def merged(override: Settings, base: Settings) -> dict[str, Any]:
    """Return ``base`` with ``override`` merged in, as config inheritance would.

    Neither argument is changed.
    """
    return dict(Config._merge_a_into_b(_copy_nested(override), _copy_nested(base)))


def _copy_nested(cfg: Settings) -> ConfigDict:
    return ConfigDict(
        {
            key: _copy_nested(value) if isinstance(value, dict) else value
            for key, value in cfg.items()
        }
    )


def check_installed(scope: str | None) -> None:
    """Refuse a missing toolbox, of which mmengine only warns."""
    if scope and scope in MODULE2PACKAGE and importlib.util.find_spec(scope) is None:
        package = MODULE2PACKAGE[scope]
        raise ConfigError(
            f'the toolbox {scope} is not installed: pip install {package}'
        )


def toolbox_config(name: str) -> str:
    """Return the path of a toolbox's config, such as ``mmseg::fcn/x.py``."""
    check_installed(name.partition('::')[0])
    return Config._get_cfg_path(name, '')[0]


def has_lazy_imports(cfg: Config) -> bool:
    """Return whether a config's file inherits by ``read_base``, and not ``_base_``."""
    path = cfg.filename or ''
    return os.path.isfile(path) and Config._is_lazy_import(path)


def base_configs(cfg: Config) -> Iterator[Config]:
    """Yield the files that a config inherits from, each before its own bases."""
    # `cfg.text` is each base's text and then the file's, each under its path.
    lines = reversed((cfg.text or '').splitlines())
    paths = [line for line in lines if os.path.isabs(line) and os.path.isfile(line)]
    for path in paths[1:]:
        yield Config.fromfile(path, import_custom_modules=False)


def dataset_class(cfg: object) -> Any:
    """Return the class that a dataset's config names, or ``None`` if it is unknown."""
    if not isinstance(cfg, Mapping):
        return None
    if not isinstance(cfg.get('type'), str):
        return cfg.get('type')
    try:
        with DATASETS.switch_scope_and_registry(cfg.get('_scope_')) as registry:
            return registry.get(cfg['type'])
    except (ImportError, AssertionError, RuntimeError):  # building it will say why
        return None


def read_dump(text: object) -> dict[str, Any]:
    """Parse a dumped config into a dict. Unlike mmengine, this runs no code.

    >>> read_dump('a = dict(b=[1, dict(c=None)])')
    {'a': {'b': [1, {'c': None}]}}
    """

    class DictCalls(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(float(node.id)) if node.id in ('inf', 'nan') else node

        def visit_Call(self, node: ast.Call) -> ast.AST:
            self.generic_visit(node)
            if getattr(node.func, 'id', None) != 'dict' or node.args:
                return node.args[0] if len(node.args) == 1 else node
            keys: list[Any] = [ast.Constant(argument.arg) for argument in node.keywords]
            return ast.Dict(keys, [argument.value for argument in node.keywords])

    try:
        lines = ast.parse(text).body if isinstance(text, str) else []
    except (SyntaxError, ValueError):  # it held an object, which a dump cannot spell
        return {}
    settings: dict[str, Any] = {}
    for line in lines:
        if not isinstance(line, ast.Assign):
            continue
        key = line.targets[0]
        if isinstance(key, ast.Name):
            settings[key.id] = UNREADABLE
            with suppress(ValueError):
                settings[key.id] = ast.literal_eval(DictCalls().visit(line.value))
    return settings


def keys_lost_in_a_dump(keys: Collection[object]) -> list[str]:
    """Return the keys of a dict that mmengine, which does not escape them, cannot dump.

    >>> keys_lost_in_a_dump(['global', 'web']), keys_lost_in_a_dump(['if', "kid's"])
    (['global'], ["kid's"])
    """
    texts = [key for key in keys if isinstance(key, str)]
    if all(str(key).isidentifier() for key in keys):  # it writes `dict(key=...)`
        return [key for key in texts if keyword.iskeyword(key)]
    return [key for key in texts if set(key) & set("'\\\n\r")]


def check_can_be_dumped(settings: object, path: str = '') -> None:
    """Refuse a key on which the Runner would fail, as it logs and saves the config."""
    if isinstance(settings, (list, tuple)):
        for number, item in enumerate(settings):
            check_can_be_dumped(item, f'{path}.{number}')
    elif isinstance(settings, Mapping):
        if lost := keys_lost_in_a_dump(settings):
            advice = 'Choose another name'
            if path.endswith('labels'):
                advice = f'Write pairs instead: labels={list(settings.items())}'
            raise ConfigError(
                f'{path[1:]} has the key {lost[0]!r}, but mmengine cannot save a '
                'config with a key that is a Python keyword, or holds a quote or a '
                f'backslash. {advice}.'
            )
        for key, value in settings.items():
            check_can_be_dumped(value, f'{path}.{key}')


def formatter_home() -> ModuleType:
    """Return the module in which ``Config`` finds ``FormatCode``.

    onedl-mmengine imports it from yapf at each use.
    """
    if hasattr(config_module, 'FormatCode'):
        return config_module
    return importlib.import_module('yapf.yapflib.yapf_api')


def formatting_once() -> AbstractContextManager[None]:
    """Return a context that caches yapf's formatting of a config.

    Otherwise each save formats the config again, which takes seconds.
    """
    module = formatter_home()
    format_code = module.FormatCode
    last: dict[str, Any] = {}

    def format_cached(text: str, **options: object) -> Any:
        if last.get('text') != text:
            last.update(result=format_code(text, **options), text=text)
        return last['result']

    return overriding(module, FormatCode=format_cached)
