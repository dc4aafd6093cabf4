"""Says in words how two built modules differ."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

_MOST_LISTED = 8
#: Settings that do not change what a trained module computes.
_HARMLESS = ('training', 'pretrained', 'init_cfg', 'inplace', 'zero_init_residual')


def shape_differences(own: nn.Module, mains: nn.Module) -> list[str]:
    """The parameters that one of them lacks, or has in another shape."""
    here, there = (
        {name: tuple(value.shape) for name, value in module.named_parameters()}
        for module in (own, mains)
    )
    return [
        _worded(name, here.get(name, 'missing'), there.get(name, 'missing'))
        for name in {**here, **there}
        if here.get(name) != there.get(name)
    ]


def setting_differences(own: nn.Module, mains: nn.Module) -> list[str]:
    """Each kind of setting that differs, at the first place where it does.

    Modules are compared, and not configs, which leave defaults unsaid.
    """
    found: dict[str, str] = {}
    counterparts = dict(mains.named_modules())
    for path, module in own.named_modules():
        if path in counterparts:
            here, there = _settings(module), _settings(counterparts[path])
            for key in here:
                if here[key] != there.get(key, here[key]):
                    place = f'{path}.{key}'.lstrip('.')
                    found.setdefault(key, _worded(place, here[key], there[key]))
    return list(found.values())


def listed(differences: Sequence[str]) -> str:
    """The first few."""
    more = len(differences) - _MOST_LISTED
    return '; '.join(differences[:_MOST_LISTED]) + f'; and {more} more' * (more > 0)


def _settings(module: nn.Module) -> dict[str, object]:
    settings: dict[str, object] = dict(type=type(module).__name__)
    for key, value in vars(module).items():
        items = tuple(value) if isinstance(value, (list, tuple)) else (value,)
        is_plain = all(isinstance(x, (int, float, str, type(None))) for x in items)
        if is_plain and not key.startswith('_') and key not in _HARMLESS:
            settings[key] = items if isinstance(value, list) else value
    return settings


def _worded(name: str, here: object, there: object) -> str:
    return f'{name} is {here} here, and {there} in the main task'
