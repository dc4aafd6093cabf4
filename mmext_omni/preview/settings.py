"""Turns the parts of a config into the arguments of a dry Runner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATA_SAMPLERS, HOOKS, PARAM_SCHEDULERS

from ..compat.ancestry import is_stock
from ..compat.loops import names_stock_loop
from ..errors import blame, check_keys
from ..settings import arguments, type_name, values_of
from ..sources.parse import is_dataloader_dict
from ..sources.training import training_entries
from .dry_loop import DryLRLoop
from .toolbox import Toolbox

_OMNI_LOOPS = ('OmniEpochTrainLoop', 'OmniIterTrainLoop')
_VALIDATION_KEYS = ('val_begin', 'val_interval', 'dynamic_intervals')
#: The slots of ``default_hooks`` whose hooks only log, time, shuffle or save.
_IDLE_HOOKS = ('visualization', 'timer', 'sampler_seed', 'logger', 'checkpoint')


def resolve_schedulers(schedulers: object, toolbox: Toolbox) -> Any:
    """``param_scheduler`` in any of its forms, with each type resolved to a class."""
    if isinstance(schedulers, (list, tuple)):
        return [resolve_schedulers(one, toolbox) for one in schedulers]
    if not isinstance(schedulers, Mapping):
        return schedulers
    settings = arguments(schedulers)
    if 'type' not in settings:
        return {
            name: resolve_schedulers(part, toolbox) for name, part in settings.items()
        }
    with blame('param_scheduler'):
        kind = toolbox.require(schedulers, PARAM_SCHEDULERS)
    if getattr(kind, 'need_val_args', False):
        settings.setdefault('monitor', 'loss')  # mmengine's default
    return {**settings, 'type': kind}


def tells_groups_apart(schedulers: object, hooks: Sequence[object]) -> bool:
    """Whether equal parameter groups may get unequal values.

    Args:
        schedulers: As ``resolve_schedulers`` returns them.
        hooks: The names of the hooks that run, besides the stock one for schedulers.
    """
    kinds = [kind for kind in values_of('type', schedulers) if callable(kind)]
    values = values_of('eta_max', schedulers) + values_of('min_value', schedulers)
    listed = any(isinstance(value, (list, tuple)) for value in values)
    return bool(hooks) or listed or not all(map(is_stock, kinds))


def choose_hooks(
    cfg: Config, wanted: Sequence[str], toolbox: Toolbox, notes: list[str]
) -> list[Any]:
    """The hooks that are to run: the one that steps schedulers, and the ``wanted``."""
    defaults = arguments(cfg.get('default_hooks') or {})
    stepper = defaults.pop('param_scheduler', dict(type='ParamSchedulerHook'))
    defaults.pop('runtime_info', None)
    extra = [hook for key, hook in defaults.items() if hook and key not in _IDLE_HOOKS]
    custom = [*(cfg.get('custom_hooks') or ()), *extra]
    wanted = [type_name(dict(type=name)) for name in wanted]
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
    if not is_dataloader_dict(loader) or 'dataset' not in loader:
        return loader
    if '_scope_' in loader:  # it names its own toolbox
        return loader
    samplers = {
        key: toolbox.resolve(loader[key], DATA_SAMPLERS)
        for key in ('sampler', 'batch_sampler')
        if key in loader
    }
    return {**loader, **samplers, 'dataset': toolbox.in_scope(loader['dataset'])}


def dry_train_cfg(cfg: Config, toolbox: Toolbox, notes: list[str]) -> dict[str, Any]:
    """``train_cfg``, for the ``DryLRLoop`` that stands in for its loop."""
    kind = type_name(cfg.train_cfg)
    settings = arguments(cfg.train_cfg)
    settings.pop('by_epoch', None)
    if kind in _OMNI_LOOPS:
        order = settings.pop('source_order', None)
        given = (
            settings.get('main_name', 'main'),
            cfg.train_dataloader,
            settings.get('sources'),
        )
        _, *entries = training_entries(*given, order, toolbox.read_config).items()
        settings['sources'] = {name: scoped_loader(e, toolbox) for name, e in entries}
    elif not names_stock_loop(cfg.train_cfg):
        notes.append(f'Left out the train loop {kind}, and took it for a stock loop.')
        keys = ('max_epochs', 'max_iters', *_VALIDATION_KEYS)
        settings = {key: settings[key] for key in keys if key in settings}
    return {**settings, 'type': DryLRLoop, 'omni': kind in _OMNI_LOOPS}
