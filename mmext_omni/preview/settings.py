"""Turns the parts of a config into the arguments of a dry Runner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATA_SAMPLERS, HOOKS, PARAM_SCHEDULERS

from ..errors import blame, check_keys, type_name
from ..loading.config import name_entries
from ..loops.dry import DryLRLoop
from .toolbox import Toolbox

_STOCK_LOOPS = ('None', 'EpochBasedTrainLoop', 'IterBasedTrainLoop')
_OMNI_LOOPS = ('OmniEpochTrainLoop', 'OmniIterTrainLoop')
_STOCK_LOOP_KEYS = (
    'max_epochs',
    'max_iters',
    'val_begin',
    'val_interval',
    'dynamic_intervals',
)
_STOCK_HOOK_SLOTS = (
    'runtime_info',
    'visualization',
    'timer',
    'sampler_seed',
    'logger',
    'checkpoint',
)


def resolve_schedulers(schedulers: Any, toolbox: Toolbox) -> Any:
    """``param_scheduler`` in any of its forms, with each type resolved to a class."""
    if isinstance(schedulers, (list, tuple)):
        return [resolve_schedulers(one, toolbox) for one in schedulers]
    if not isinstance(schedulers, Mapping):
        return schedulers
    settings = {key: value for key, value in schedulers.items() if key != '_scope_'}
    if 'type' not in settings:
        return {
            name: resolve_schedulers(part, toolbox) for name, part in settings.items()
        }
    with blame('param_scheduler'):
        kind = toolbox.require(schedulers, PARAM_SCHEDULERS)
    if getattr(kind, 'need_val_args', False):
        settings.setdefault('monitor', 'loss')  # mmengine's default
    return {**settings, 'type': kind}


def values_of(key: str, settings: Any) -> list[Any]:
    """Every value of ``key``, at any depth of ``settings``."""
    if isinstance(settings, Mapping):
        own = [settings[key]] if key in settings else []
        return own + values_of(key, list(settings.values()))
    if isinstance(settings, (list, tuple)):
        return [value for item in settings for value in values_of(key, item)]
    return []


def lists_per_group(schedulers: Any) -> bool:
    """Whether a scheduler has a setting for each group, which must then all stay."""
    values = values_of('eta_max', schedulers) + values_of('min_value', schedulers)
    return any(isinstance(value, (list, tuple)) for value in values)


def choose_hooks(
    cfg: Config, wanted: Sequence[str], toolbox: Toolbox, notes: list[str]
) -> list[Any]:
    """The hooks that are to run: the one that steps schedulers, and the ``wanted``."""
    defaults = {**(cfg.get('default_hooks') or {})}
    defaults.pop('_scope_', None)
    stepper = defaults.pop('param_scheduler', dict(type='ParamSchedulerHook'))
    extra = [
        hook for key, hook in defaults.items() if hook and key not in _STOCK_HOOK_SLOTS
    ]
    custom = [*(cfg.get('custom_hooks') or ()), *extra]
    with blame('hooks'):
        check_keys('hook', wanted, list(map(type_name, custom)))
        chosen = [hook for hook in custom if type_name(hook) in wanted]
        for hook in filter(None, [stepper, *chosen]):
            toolbox.require(hook, HOOKS)
    if left_out := [type_name(hook) for hook in custom if hook not in chosen]:
        notes.append(
            f'Left out the hooks {", ".join(left_out)}. --hooks NAME runs one.'
        )
    return [toolbox.resolve(hook, HOOKS) for hook in [stepper, *chosen] if hook]


def scoped_loader(loader: Any, toolbox: Toolbox) -> Any:
    """A dataloader dict whose parts will find their toolbox if they are built."""
    if not isinstance(loader, Mapping) or 'dataset' not in loader:
        return loader
    samplers = {
        key: toolbox.resolve(loader[key], DATA_SAMPLERS)
        for key in ('sampler', 'batch_sampler')
        if key in loader
    }
    return {**loader, **samplers, 'dataset': toolbox.in_scope(loader['dataset'])}


def dry_train_cfg(train_cfg: Any, toolbox: Toolbox, notes: list[str]) -> dict[str, Any]:
    """``train_cfg``, for the ``DryLRLoop`` that stands in for its loop."""
    kind = type_name(train_cfg)
    settings = {k: v for k, v in train_cfg.items() if k not in ('by_epoch', '_scope_')}
    if kind in _OMNI_LOOPS:
        entries = name_entries(settings.get('sources'), {}).items()
        settings['sources'] = {name: scoped_loader(e, toolbox) for name, e in entries}
    elif kind not in _STOCK_LOOPS:
        notes.append(f'Left out the train loop {kind}, and took it for a stock loop.')
        settings = {key: settings[key] for key in _STOCK_LOOP_KEYS if key in settings}
    return {**settings, 'type': DryLRLoop, 'omni': kind in _OMNI_LOOPS}
