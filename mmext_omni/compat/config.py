"""The rules by which mmengine's config files find and override each other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.registry import DATASETS

from ..settings import Settings


def merged(override: Settings, base: Settings) -> dict[str, Any]:
    """``base`` as a config file that inherits it would leave it. Neither is changed."""
    return dict(Config._merge_a_into_b(_own_copy(override), _own_copy(base)))


def _own_copy(cfg: Settings) -> ConfigDict:
    items = cfg.items()
    return ConfigDict({k: _own_copy(v) if isinstance(v, dict) else v for k, v in items})


def toolbox_config(name: str) -> str:
    """The path of a config such as ``mmseg::fcn/x.py``."""
    return Config._get_cfg_path(name, '')[0]


def dataset_class(cfg: object) -> Any:
    """The class that a dataset's config names; ``None`` if it cannot be found."""
    if not isinstance(cfg, Mapping) or not isinstance(cfg.get('type'), str):
        return cfg.get('type') if isinstance(cfg, Mapping) else None
    try:
        with DATASETS.switch_scope_and_registry(cfg.get('_scope_')) as registry:
            return registry.get(cfg['type'])
    except (ImportError, AssertionError, RuntimeError):  # building it will say why
        return None
