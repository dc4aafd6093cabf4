"""Finds config files, those that ship with the package included."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import ConfigError

_PREFIX = 'mmext_omni::'


def find_config(name: str | os.PathLike[str]) -> str:
    """The path of a config; ``mmext_omni::demo/ratio.py`` is one of our own."""
    name = os.fspath(name)
    path = Path(name).expanduser()
    if name.startswith(_PREFIX):
        package = Path(__file__).parents[1]
        installed = package / 'configs'
        root = installed if installed.is_dir() else package.parent / 'configs'
        path = root / name[len(_PREFIX) :]
    if not path.is_file():
        raise ConfigError(f'there is no config file at {str(path)!r}.')
    return str(path)
