"""Finds the modules that FSDP gathers one at a time, and checks that it can."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn

from ..utils.errors import ConfigError, check_keys
from ..utils.settings import type_name


def find_units(model: nn.Module, kinds: Collection[str]) -> list[nn.Module]:
    """Return the modules whose class is named in ``kinds``, inner modules first."""
    with_forward = (
        m for m in model.modules() if type(m).forward is not nn.Module.forward
    )
    known = {type_name(module) for module in with_forward if list(module.parameters())}
    check_keys('class of module', kinds or [None], sorted(known))
    return [m for m in reversed(list(model.modules())) if type_name(m) in kinds]


def norms_with_statistics(model: nn.Module) -> list[nn.Module]:
    """Return the norms whose weights must keep their running statistics' precision."""
    norms = (m for m in model.modules() if getattr(m, 'running_mean', None) is not None)
    return [norm for norm in norms if list(norm.parameters())]


def check_ties(model: nn.Module, units: Collection[nn.Module]) -> None:
    """Refuse a parameter that two units share, since FSDP would make two of it."""
    unit_at: dict[str, nn.Module] = {}
    first: dict[Tensor, tuple[str, nn.Module]] = {}
    for path, owner in model.named_modules(remove_duplicate=False):
        outer = unit_at.get(path.rpartition('.')[0], model)
        unit = owner if owner in units else outer
        unit_at[path] = unit
        for name, parameter in owner.named_parameters(path, recurse=False):
            other, other_unit = first.setdefault(parameter, (name, unit))
            if other_unit is not unit:
                raise ConfigError(
                    f'{name} is tied to {other}, and shard would part them. Name a '
                    'class that holds both, or neither.'
                )


def check_no_aliases(model: nn.Module) -> None:
    """Refuse a module that keeps an extra reference to a parameter.

    FSDP replaces each parameter, so that reference would go stale.
    """
    names = {p.data_ptr(): name for name, p in model.named_parameters() if p.numel()}
    for path, module in model.named_modules():
        if isinstance(module, nn.RNNBase):  # which renews its list by itself
            continue
        direct = dict(module.named_parameters(recurse=False))
        for key, value in vars(module).items():
            if isinstance(value, dict) and direct and direct.keys() <= value.keys():
                continue  # the module's own table of its parameters
            for tensor in _tensors_in(value):
                if name := names.get(tensor.data_ptr()):
                    holder = f'{path}.{key}'.lstrip('.')
                    raise ConfigError(
                        f'{holder}, of a {type_name(module)}, holds on to {name}, and '
                        'would not follow it once it is sharded. Train this model with '
                        'DDP, or let it look its parameters up each time.'
                    )


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and not value.is_sparse:
        yield value
    elif isinstance(value, (Mapping, list, tuple, set)):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from _tensors_in(item)
