"""Builds the config of an exported task, for its toolbox and without this package."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATA_SAMPLERS, HOOKS, LOOPS, MODELS

from ..sources.routes import Routes
from ..toolboxes.common.drawing import drawing_config
from ..utils.settings import Settings, type_name, values_of

_PACKAGE = __name__.partition('.')[0]
#: Keys that belong to training or to one run, or that the export writes itself.
_LEFT_OUT = (
    *('train_cfg', 'train_dataloader', 'optim_wrapper', 'param_scheduler'),
    *('auto_scale_lr', 'find_unused_parameters', 'model_wrapper_cfg', 'launcher'),
    *('work_dir', 'load_from', 'resume', 'data_preprocessor', 'custom_imports'),
)


def plain_config(run: Config, routes: Routes, task: str, overrides: Settings) -> Config:
    """Return the config that ``task`` came from, with new model and data settings."""
    task_info = routes.tasks[task]
    if task != routes.main and task_info.file is not None:
        base = task_info.file.to_dict()
    elif task_info.scope != routes.tasks[routes.main].scope:
        base = dict(drawing_config(task_info.scope), default_scope=task_info.scope)
    else:
        base = run.to_dict()
    hooks = base.get('default_hooks') or {}
    base.update(
        default_hooks={name: hook for name, hook in hooks.items() if not is_ours(hook)},
        custom_hooks=[
            hook for hook in base.get('custom_hooks') or () if not is_ours(hook)
        ],
    )
    kept = {k: v for k, v in base.items() if k not in _LEFT_OUT and not is_ours(v)}
    task_files = [t.file for t in routes.tasks.values() if t.file is not None]
    imports = {name: None for file in (run, *task_files) for name in _imports_of(file)}
    if imports:
        kept['custom_imports'] = dict(imports=list(imports))
    return Config({**kept, **overrides})


def is_ours(cfg: object) -> bool:
    """Return whether ``cfg`` uses ``like``, or a type that this package registers."""
    ours = {
        name
        for registry in (DATA_SAMPLERS, HOOKS, LOOPS, MODELS)
        for name, kind in registry.module_dict.items()
        if kind.__module__.partition('.')[0] == _PACKAGE
    }
    kinds = {type_name(dict(type=kind)) for kind in values_of('type', cfg)}
    return bool(kinds & ours or values_of('like', cfg))


def _imports_of(cfg: Config) -> list[str]:
    custom: Any = cfg.get('custom_imports')
    if not isinstance(custom, Mapping):
        return []
    names = custom.get('imports') or []
    if isinstance(names, str):
        names = [names]
    return [name for name in names if name != _PACKAGE]
