"""Reads a model's config as building the model would, without building it.

The plugin for tasks is imported only for a config that uses it, so that the package
works without that folder.
"""

from __future__ import annotations

from collections.abc import Callable

from mmengine.config import Config

from ..sources.routes import Routes, multi_task_class
from ..utils.settings import Settings


def drop_inherited_model_keys(cfg: Config) -> None:
    """Remove the keys that a ``_base_`` left in the config of a multi-task model."""
    if multi_task_class(cfg.get('model')):
        from ..tasks.inherited import without_inherited

        cfg.model = without_inherited(cfg.model, cfg)


def model_and_routes(
    model: Settings, read_config: Callable[[str], Config], preprocessor: object
) -> tuple[Settings, Routes]:
    """Return a model's config with each ``like`` resolved, and its tasks.

    Args:
        model: The config's ``model``.
        read_config: Loads a config file by the name that ``like`` gives.
        preprocessor: The ``data_preprocessor`` that the config has beside its model.
    """
    if not multi_task_class(model):
        return model, Routes()
    from ..tasks.config import resolve_task_likes, routes_of_config

    model = resolve_task_likes(model, read_config, preprocessor)
    return model, routes_of_config(model)
