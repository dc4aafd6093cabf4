"""The optimizer of a dry run: as real as the schedule needs, and no more."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import is_distributed
from mmengine.optim import OptimWrapper, OptimWrapperDict, build_optim_wrapper
from mmengine.registry import (
    MODELS,
    OPTIM_WRAPPER_CONSTRUCTORS,
    OPTIMIZERS,
    DefaultScope,
)
from torch import nn

from ..compat.optim import optimizers_of
from ..utils.errors import ConfigError, describe_error_briefly
from ..utils.settings import Settings, type_name, without_directives
from .imports import ConfigImports
from .model_config import model_and_routes
from .pretending import keep_groups, pretend_ranks

# What a key of `paramwise_cfg` must mention to affect each parameter.
_WORDS = dict(lr=('lr',), momentum=('momentum', 'betas'), wd=('decay',))
# The rest of a wrapper's settings are about precision, and may need a GPU.
_WRAPPER_KEYS = ('optimizer', 'accumulative_counts', 'paramwise_cfg', 'constructor')
_DEFAULT_CONSTRUCTOR = 'DefaultOptimWrapperConstructor'


class _StandInOptimizer(torch.optim.Optimizer):
    """Holds the settings of an optimizer that is not available."""

    def __init__(self, params: Any, **defaults: object) -> None:
        super().__init__(params, defaults)

    def step(self, closure: object = None) -> Any:
        raise RuntimeError('a stand-in optimizer cannot train')


def build_optimizer(
    cfg: Config,
    parameter: str,
    ngpus: int,
    every_group: bool,
    imports: ConfigImports,
    notes: list[str],
) -> tuple[OptimWrapper, dict[int, str]]:
    """Build the optimizer wrapper, and return it with its parameters' names by ``id``.

    Equal parameter groups are merged, unless ``every_group`` is set.
    """
    settings = _for_dry_run(cfg.optim_wrapper, imports, notes)
    has_groups = every_group and settings.get('paramwise_cfg')
    if has_groups or _needs_model(settings, parameter):
        try:
            # YOLOv5's constructor scales the weight decay by the world size.
            with nullcontext() if is_distributed() else pretend_ranks(ngpus):
                wrapper, names = _build_on_model(cfg, settings, imports)
        except Exception as error:
            cause = (
                str(error)
                if isinstance(error, ConfigError)
                else describe_error_briefly(error)
            )
            notes.append(
                f'Left out the parameter groups, and drew the base curve: {cause}'
            )
        else:
            if not every_group:
                for single in optimizers_of(wrapper).values():
                    merge_equal_groups(single, parameter)
            return wrapper, names
    wrappers = {
        name: OptimWrapper(_build_bare(optimizer, notes), counts)
        for name, optimizer, counts in _find_optimizers(settings)
    }
    if not wrappers:
        raise ConfigError(
            'optim_wrapper holds no optimizer. Add optimizer=dict(type=...).'
        )
    return wrappers.get('') or OptimWrapperDict(**wrappers), {}


def _for_dry_run(
    settings: Settings, imports: ConfigImports, notes: list[str]
) -> dict[str, Any]:
    kept = dict(settings)
    if 'type' in settings.get('optimizer', ()) or 'type' in settings:
        kept = {k: v for k, v in kept.items() if k in _WRAPPER_KEYS or _is_wrapper(v)}
        if 'type' in settings.get('optimizer', ()):  # some constructors need it named
            kept['type'] = OptimWrapper
    for key, value in kept.items():
        if key == 'optimizer' and 'type' in value:
            kept[key] = _real_or_stand_in(value, imports, notes)
        elif _is_wrapper(value):
            kept[key] = _for_dry_run(value, imports, notes)
    return kept


def _is_wrapper(value: object) -> bool:
    return isinstance(value, Mapping) and 'optimizer' in value


def _real_or_stand_in(
    optimizer: Settings, imports: ConfigImports, notes: list[str]
) -> dict[str, Any]:
    settings = without_directives(optimizer)
    try:
        return {**settings, 'type': imports.require(optimizer, OPTIMIZERS)}
    except ConfigError as error:
        notes.append(_stand_in_note(optimizer, str(error)))
        return {**settings, 'type': _StandInOptimizer}


def _stand_in_note(optimizer: Settings, cause: str) -> str:
    return (
        f'Left out the optimizer {type_name(optimizer)} and its defaults, and used '
        f'only the settings in the config: {cause}'
    )


def _needs_model(settings: Settings, parameter: str) -> bool:
    def mentions(value: object) -> bool:
        return isinstance(value, Mapping) and any(
            mentions(item)
            if isinstance(item, Mapping)
            else any(w in key for w in _WORDS[parameter])
            for key, item in value.items()
        )

    custom = settings.get('constructor', _DEFAULT_CONSTRUCTOR) != _DEFAULT_CONSTRUCTOR
    return custom or mentions(settings.get('paramwise_cfg'))


def _build_on_model(
    cfg: Config, settings: dict[str, Any], imports: ConfigImports
) -> tuple[OptimWrapper, dict[int, str]]:
    constructor = dict(type=settings.get('constructor', _DEFAULT_CONSTRUCTOR))
    imports.require(constructor, OPTIM_WRAPPER_CONSTRUCTORS)
    imports.require(cfg.model, MODELS)
    model_cfg = imports.in_scope(cfg.model)
    with DefaultScope.overwrite_default_scope(model_cfg['_scope_']):
        top_level = cfg.get('data_preprocessor')
        model_cfg, _ = model_and_routes(model_cfg, imports.read_config, top_level)
        model_cfg = _without_downloads(model_cfg)
        model = MODELS.build(type(cfg.model)(model_cfg))
        wrapper = build_optim_wrapper(model, type(cfg.optim_wrapper)(settings))
    return wrapper, {id(value): name for name, value in model.named_parameters()}


def _without_downloads(cfg: Any) -> Any:
    """Return ``cfg`` with every ``pretrained`` turned off.

    Weights are never initialised here, but some models fetch them when built.
    """
    if type(cfg) in (list, tuple):
        return type(cfg)(map(_without_downloads, cfg))
    if not isinstance(cfg, Mapping):
        return cfg
    settings = {key: _without_downloads(value) for key, value in cfg.items()}
    if settings.get('pretrained'):
        settings['pretrained'] = False if settings['pretrained'] is True else None
    return settings


def _find_optimizers(
    settings: Settings, name: str = ''
) -> Iterator[tuple[str, Settings, int]]:
    optimizer = settings.get('optimizer') or {}
    counts = settings.get('accumulative_counts', 1)
    if 'type' in optimizer:
        yield name, optimizer, counts
        return
    for key, value in {**settings, **optimizer}.items():
        if _is_wrapper(value):
            yield from _find_optimizers(value, key)
        elif key in optimizer and isinstance(value, Mapping):
            yield key, value, counts


def _build_bare(optimizer: Settings, notes: list[str]) -> torch.optim.Optimizer:
    settings = dict(copy.deepcopy(optimizer), params=[nn.Parameter(torch.zeros(2, 2))])
    try:
        built = OPTIMIZERS.build(settings)
    except Exception as error:
        notes.append(_stand_in_note(optimizer, describe_error_briefly(error)))
        built = OPTIMIZERS.build({**settings, 'type': _StandInOptimizer})
    if built.defaults.get('lr') is None:
        raise ConfigError(
            'the optimizer has no lr to schedule. Give it one in the config.'
        )
    return built


def merge_equal_groups(
    wrapper: OptimWrapper, parameter: str, schedulers: Sequence[object] = ()
) -> None:
    """Merge the parameter groups that have equal settings.

    A model may have a thousand groups, and a dry run's time grows with their number.
    """
    groups = wrapper.optimizer.param_groups
    firsts: dict[str, int] = {}
    for number, group in enumerate(groups):
        settings = [
            (key, value)
            for key, value in sorted(group.items())
            if isinstance(value, (int, float, tuple))
            and not key.endswith('_mult')  # the constructor has applied those
            and (key != 'weight_decay' or parameter == 'wd')
        ]
        first = firsts.setdefault(repr(settings), number)
        if first != number:
            groups[first]['params'].extend(group['params'])
    keep_groups(wrapper, list(firsts.values()), schedulers)
