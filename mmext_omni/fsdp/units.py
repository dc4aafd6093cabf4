"""The modules that FSDP gathers one at a time, and whether a model can be so cut."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn

from ..utils.errors import ConfigError, check_keys
from ..utils.settings import type_name


def find_units(model: nn.Module, kinds: Collection[str]) -> list[nn.Module]:
    """Those of these classes, inner ones first."""
    fit = (m for m in model.modules() if type(m).forward is not nn.Module.forward)
    known = {type_name(module) for module in fit if list(module.parameters())}
    check_keys('class of module', kinds or [None], sorted(known))
    return [m for m in reversed(list(model.modules())) if type_name(m) in kinds]


def norms_with_statistics(model: nn.Module) -> list[nn.Module]:
    """Those whose weights must keep the precision of their running statistics."""
    norms = (m for m in model.modules() if getattr(m, 'running_mean', None) is not None)
    return [norm for norm in norms if list(norm.parameters())]


def check_ties(model: nn.Module, units: Collection[nn.Module]) -> None:
    """FSDP would make two of a parameter that two of its units have."""
    unit_at: dict[str, nn.Module] = {}
    first: dict[Tensor, tuple[str, nn.Module]] = {}
    for path, owner in model.named_modules(remove_duplicate=False):
        outer = unit_at.get(path.rpartition('.')[0], model)
        unit_at[path] = own = owner if owner in units else outer
        for name, parameter in owner.named_parameters(path, recurse=False):
            other, unit = first.setdefault(parameter, (name, own))
            if unit is not own:
                raise ConfigError(
                    f'{name} is tied to {other}, and shard would part them. Name a '
                    'class that holds both, or neither.'
                )


def check_no_aliases(model: nn.Module) -> None:
    """FSDP replaces each parameter, so a module's own hold on one would go stale."""
    names = {p.data_ptr(): name for name, p in model.named_parameters() if p.numel()}
    for path, module in model.named_modules():
        if isinstance(module, nn.RNNBase):  # which renews its list by itself
            continue
        own = dict(module.named_parameters(recurse=False))
        for key, value in vars(module).items():
            is_registry = isinstance(value, dict) and own and own.keys() <= value.keys()
            for tensor in () if is_registry else _tensors_in(value):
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
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
