"""Turns the parts of a config into the arguments of a dry Runner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATA_SAMPLERS, HOOKS, PARAM_SCHEDULERS, DefaultScope

from ..compat.ancestry import is_stock
from ..compat.loops import names_stock_loop
from ..labels.config import RunConfig, Stage, task_models
from ..sources.parse import is_dataloader_dict
from ..sources.set_entries import STAGES
from ..sources.train_spec import TrainSpec
from ..utils.errors import check_keys, error_context
from ..utils.settings import type_name, values_of, without_directives
from .dry_loop import DryLRLoop
from .imports import ConfigImports
from .model_config import model_and_routes

_OMNI_LOOPS = ('OmniEpochTrainLoop', 'OmniIterTrainLoop')
_VALIDATION_KEYS = ('val_begin', 'val_interval', 'dynamic_intervals')
#: The slots of ``default_hooks`` whose hooks only log, time, shuffle or save.
_IDLE_HOOKS = ('visualization', 'timer', 'sampler_seed', 'logger', 'checkpoint')


def resolve_schedulers(schedulers: object, imports: ConfigImports) -> Any:
    """Return ``param_scheduler``, in any of its forms, with each type as a class."""
    if isinstance(schedulers, (list, tuple)):
        return [resolve_schedulers(item, imports) for item in schedulers]
    if not isinstance(schedulers, Mapping):
        return schedulers
    settings = without_directives(schedulers)
    if 'type' not in settings:
        return {
            name: resolve_schedulers(part, imports) for name, part in settings.items()
        }
    with error_context('param_scheduler'):
        kind = imports.require(schedulers, PARAM_SCHEDULERS)
    if getattr(kind, 'need_val_args', False):
        settings.setdefault('monitor', 'loss')  # mmengine's default
    return {**settings, 'type': kind}


def tells_groups_apart(schedulers: object, hooks: Sequence[object]) -> bool:
    """Return whether equal parameter groups may get unequal values.

    Args:
        schedulers: As ``resolve_schedulers`` returns them.
        hooks: The names of the hooks that run, besides the stock one for schedulers.
    """
    kinds = [kind for kind in values_of('type', schedulers) if callable(kind)]
    values = values_of('eta_max', schedulers) + values_of('min_value', schedulers)
    listed = any(isinstance(value, (list, tuple)) for value in values)
    return bool(hooks) or listed or not all(map(is_stock, kinds))


def choose_hooks(
    cfg: Config, wanted: Sequence[str], imports: ConfigImports, notes: list[str]
) -> list[Any]:
    """Return the hooks to run: the one that steps schedulers, and the ``wanted``."""
    defaults = without_directives(cfg.get('default_hooks') or {})
    stepper = defaults.pop('param_scheduler', dict(type='ParamSchedulerHook'))
    defaults.pop('runtime_info', None)
    extra = [hook for key, hook in defaults.items() if hook and key not in _IDLE_HOOKS]
    custom = [*(cfg.get('custom_hooks') or ()), *extra]
    wanted = [type_name(dict(type=name)) for name in wanted]
    with error_context('hooks'):
        check_keys('hook', wanted, list(map(type_name, custom)))
        chosen = [hook for hook in custom if type_name(hook) in wanted]
        for hook in filter(None, [stepper, *chosen]):
            imports.require(hook, HOOKS)
    if left_out := [type_name(hook) for hook in custom if hook not in chosen]:
        notes.append(
            f'Left out the hooks {", ".join(left_out)}. --hooks NAME runs one.'
        )
    return [imports.resolve(hook, HOOKS) for hook in [stepper, *chosen] if hook]


def scoped_loader(loader: Any, imports: ConfigImports) -> Any:
    """Add scopes to a dataloader dict, so that its parts find their toolbox."""
    if not is_dataloader_dict(loader) or 'dataset' not in loader:
        return loader
    if '_scope_' in loader:  # it names its own toolbox
        return loader
    samplers = {
        key: imports.resolve(loader[key], DATA_SAMPLERS)
        for key in ('sampler', 'batch_sampler')
        if key in loader
    }
    return {**loader, **samplers, 'dataset': imports.in_scope(loader['dataset'])}


def run_config(cfg: Config, imports: ConfigImports) -> RunConfig:
    """Return the ``RunConfig`` that a real Runner would have for ``cfg``."""
    model, preprocessor = cfg.get('model') or {}, cfg.get('data_preprocessor')
    scope = cfg.get('default_scope')
    with DefaultScope.overwrite_default_scope(scope or 'mmengine'):
        model, routes = model_and_routes(model, imports.read_config, preprocessor)
    stages = {
        name: Stage(
            *(cfg.get(f'{name}_{key}') for key in ('cfg', 'dataloader', 'evaluator'))
        )
        for name in STAGES
        if cfg.get(f'{name}_cfg') is not None
    }
    return RunConfig(
        routes,
        task_models(routes, model, preprocessor),
        stages,
        imports.read_config,
        scope,
    )


def dry_train_cfg(
    cfg: Config, imports: ConfigImports, notes: list[str]
) -> dict[str, Any]:
    """Return ``train_cfg`` for the ``DryLRLoop`` that stands in for its loop."""
    kind = type_name(cfg.train_cfg)
    settings = without_directives(cfg.train_cfg)
    settings.pop('by_epoch', None)
    if kind in _OMNI_LOOPS:
        spec = TrainSpec.parse(settings)
        _, *entries = spec.entries(cfg.train_dataloader, imports.read_config).items()
        settings.pop('source_order', None)
        settings['sources'] = {name: scoped_loader(e, imports) for name, e in entries}
    elif not names_stock_loop(cfg.train_cfg):
        notes.append(f'Left out the train loop {kind}, and took it for a stock loop.')
        keys = ('max_epochs', 'max_iters', *_VALIDATION_KEYS)
        settings = {key: settings[key] for key in keys if key in settings}
    return {**settings, 'type': DryLRLoop, 'omni': kind in _OMNI_LOOPS}
