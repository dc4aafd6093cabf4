"""Finds config files, and keeps the Runner's dumps of its config usable.

A config may also be one that ships with this package or with a toolbox.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from mmengine.config import Config
from mmengine.runner import Runner

from ..compat.config import toolbox_config
from ..utils.errors import ConfigError

_PREFIX = 'mmext_omni::'


def find_config(name: str | os.PathLike[str]) -> str:
    """Return the path of a config, such as our own ``mmext_omni::demo/ratio.py``."""
    name = os.fspath(name)
    path = Path(name).expanduser()
    if name.startswith(_PREFIX):
        package = Path(__file__).parents[1]
        installed = package / 'configs'
        root = installed if installed.is_dir() else package.parent / 'configs'
        path = root / name[len(_PREFIX) :]
    elif '::' in name:
        path = Path(toolbox_config(name))
    if not path.is_file():
        raise ConfigError(f'there is no config file at {str(path)!r}.')
    return str(path)


def is_config_file(name: str) -> bool:
    """Return whether ``name`` is spelled like a config file."""
    return '::' in name or name.endswith(('.py', '.json', '.yaml', '.yml'))


def find_beside(cfg: Config, name: str) -> str:
    """Find a config that ``cfg`` names: beside its file, or in the working folder."""
    beside = Path(cfg.filename or '').parent / name
    return find_config(beside if beside.is_file() else name)


def read_beside(cfg: Config, name: str) -> Config:
    """Load a config that ``cfg`` names, with its ``custom_imports``."""
    return Config.fromfile(find_beside(cfg, name))


def read_for(runner: Runner, name: str) -> Config:
    """Load a config that the Runner's config names, and let its dumps find it too."""
    path = find_beside(runner.cfg, name)
    if '::' not in name and not (os.path.isfile(name) and os.path.samefile(name, path)):
        # A dump lies in another folder, so it needs the path from the working folder.
        respell_like(dict(runner.cfg), name, os.path.relpath(path))
        dump_again(runner)
    return Config.fromfile(path)


def keep_order_in_dumps(runner: Runner, section: str, names: list[str]) -> None:
    """Write ``source_order`` into the run's config, if a dump would lose that order.

    mmengine sorts the keys of every dict that it dumps.
    """
    cfg = runner.cfg.get(section) or {}
    if not isinstance(cfg.get('sources'), Mapping) or names - cfg['sources'].keys():
        return
    if names != list(cfg.get('source_order') or sorted(names)):
        cfg['source_order'] = names
        dump_again(runner)


def dump_again(runner: Runner) -> None:
    """Write ``runner.cfg`` over the dumps that the Runner made of it."""
    runner.dump_config()
    runner.visualizer.add_config(runner.cfg)


def respell_like(cfg: object, name: str, path: str) -> None:
    """Replace each ``like=name``, at any depth of ``cfg``, by ``path``."""
    if isinstance(cfg, dict) and cfg.get('like') == name:
        cfg['like'] = path
    if isinstance(cfg, (Mapping, list, tuple)):
        values = cfg.values() if isinstance(cfg, Mapping) else cfg
        for value in values:
            respell_like(value, name, path)
