"""Compares a task's module with the main task's, in its weights and in its settings."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from ..compat.modules import STATISTICS, is_batch_norm, norm_layers

_MOST_LISTED = 8
#: Settings that do not change what a trained module computes.
_HARMLESS_SETTINGS = (
    'training',
    'pretrained',
    'init_cfg',
    'inplace',
    'with_cp',
    'zero_init_residual',
)


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of a module's state, without BatchNorm's statistics."""
    statistics = {
        f'{path}.{name}'.lstrip('.')
        for path in norm_layers(module)
        for name in STATISTICS
    }
    state = module.state_dict(keep_vars=True)
    return {
        key: value
        for key, value in state.items()
        if isinstance(value, Tensor) and key not in statistics
    }


def shape_differences(task_module: nn.Module, main_module: nn.Module) -> list[str]:
    """Describe the weights that either module lacks, or has in another shape."""
    here, there = (
        {name: tuple(value.shape) for name, value in weights_of(module).items()}
        for module in (task_module, main_module)
    )
    return [
        _describe(name, here.get(name, 'missing'), there.get(name, 'missing'))
        for name in {**here, **there}
        if here.get(name) != there.get(name)
    ]


def setting_differences(task_module: nn.Module, main_module: nn.Module) -> list[str]:
    """Describe each kind of setting that differs, at the first place where it does.

    Modules are compared, and not configs, which leave defaults unsaid.
    """
    found: dict[str, str] = {}
    own, mains = (
        {path: plain_settings(layer) for path, layer in module.named_modules()}
        for module in (task_module, main_module)
    )
    missing = dict(type='missing')
    for path in {**own, **mains}:
        here, there = own.get(path, missing), mains.get(path, missing)
        for key in here:
            if here[key] != there.get(key, here[key]):
                place = f'{path}.{key}'.lstrip('.')
                found.setdefault(key, _describe(place, here[key], there[key]))
    return list(found.values())


def listed_differences(differences: Sequence[str]) -> str:
    """Join the first few differences for a message, and count the rest."""
    more = len(differences) - _MOST_LISTED
    listed = '; '.join(differences[:_MOST_LISTED])
    return f'{listed}; and {more} more' if more > 0 else listed


def plain_settings(module: nn.Module) -> dict[str, object]:
    """Return a module's type, and its attributes that a config could hold."""
    # The Runner turns SyncBN into BatchNorm and back, as the launcher needs.
    kind = 'BatchNorm' if is_batch_norm(module) else type(module).__name__
    settings: dict[str, object] = dict(type=kind)
    for key, value in vars(module).items():
        items = tuple(value) if isinstance(value, (list, tuple)) else (value,)
        is_plain = all(isinstance(x, (int, float, str, type(None))) for x in items)
        if is_plain and not key.startswith('_') and key not in _HARMLESS_SETTINGS:
            settings[key] = items if isinstance(value, list) else value
    return settings


def _describe(name: str, here: object, there: object) -> str:
    return f'{name} is {here} here, and {there} in the main task'
