"""The config of an exported task: all that its toolbox needs, and none of ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATA_SAMPLERS, HOOKS, LOOPS, MODELS

from ..sources.routes import Routes
from ..toolboxes.common.drawing import drawing_config
from ..utils.settings import Settings, type_name, values_of

_PACKAGE = __name__.partition('.')[0]
#: What is about training, one run of it, or a model that is written out in full here.
_LEFT_OUT = (
    *('train_cfg', 'train_dataloader', 'optim_wrapper', 'param_scheduler'),
    *('auto_scale_lr', 'find_unused_parameters', 'model_wrapper_cfg', 'launcher'),
    *('work_dir', 'load_from', 'resume', 'data_preprocessor', 'custom_imports'),
)


def plain_config(run: Config, routes: Routes, task: str, own: Settings) -> Config:
    """The config that ``task`` came from, with its ``own`` model and data."""
    facts = routes.tasks[task]
    if task != routes.main and facts.file is not None:
        base = facts.file.to_dict()
    elif facts.scope != routes.tasks[routes.main].scope:
        base = dict(drawing_config(facts.scope), default_scope=facts.scope)
    else:
        base = run.to_dict()
    hooks = base.get('default_hooks') or {}
    base.update(
        default_hooks={name: one for name, one in hooks.items() if not is_ours(one)},
        custom_hooks=[
            one for one in base.get('custom_hooks') or () if not is_ours(one)
        ],
    )
    kept = {k: v for k, v in base.items() if k not in _LEFT_OUT and not is_ours(v)}
    files = [run, *(one.file for one in routes.tasks.values() if one.file is not None)]
    if imports := {name: None for file in files for name in _imports_of(file)}:
        kept['custom_imports'] = dict(imports=list(imports))
    return Config({**kept, **own})


def is_ours(cfg: object) -> bool:
    """Whether only this package could make sense of something in ``cfg``."""
    ours = {
        name
        for registry in (DATA_SAMPLERS, HOOKS, LOOPS, MODELS)
        for name, kind in registry.module_dict.items()
        if kind.__module__.partition('.')[0] == _PACKAGE
    }
    kinds = {type_name(dict(type=kind)) for kind in values_of('type', cfg)}
    return bool(kinds & ours or values_of('like', cfg))


def _imports_of(cfg: Config) -> list[str]:
    given: Any = cfg.get('custom_imports')
    names = given.get('imports') or [] if isinstance(given, Mapping) else []
    return [n for n in ([names] if isinstance(names, str) else names) if n != _PACKAGE]
