"""``ModuleView``, which hides parts of a module's tree, and helpers for such trees.

torch has no public way to leave a child out of a tree, or to tie two layers' weights
so that a replacement in one reaches the other.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..compat.modules import STATISTICS, has_statistics

#: The attributes in which a module keeps its state, apart from its children's.
_MODULE_STATE = (
    '_parameters',
    '_buffers',
    '_non_persistent_buffers_set',
    '_state_dict_hooks',
    '_load_state_dict_pre_hooks',
    '_load_state_dict_post_hooks',
    '_version',
)


class ModuleView(nn.Module):
    """Stands in a tree for ``origin``, which stays whole and outside of it.

    Whatever walks the tree (an optimizer, ``state_dict``, DDP) meets the parameters and
    the children of ``origin``. Other attributes are read from it, and written to it.

    Args:
        origin: The module to stand for.
        without: The dotted paths of the modules to leave out.
    """

    origin: Any
    _without: Collection[str]

    def __init__(self, origin: nn.Module, without: Collection[str] = ()) -> None:
        nn.Module.__init__(self)
        self.keep(origin=origin, _without=without)
        self.keep(**{key: getattr(origin, key) for key in _MODULE_STATE})
        for name, child in origin._modules.items():
            below = [p[len(name) + 1 :] for p in without if p.startswith(f'{name}.')]
            if child is not None and name not in without:
                self._modules[name] = ModuleView(child, below) if below else child

    def keep(self, **attributes: object) -> None:
        """Set attributes on the view itself, and not on ``origin``."""
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__') or 'origin' not in vars(self):  # while being copied
            raise AttributeError(name)
        is_added = name in self._modules and name not in self.origin._modules
        return self._modules[name] if is_added else getattr(self.origin, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._belongs_to_view(name):
            vars(self)[name] = value
            return
        setattr(self.origin, name, value)
        if name in self.origin._modules:
            self._modules[name] = value

    def __delattr__(self, name: str) -> None:
        if self._belongs_to_view(name):
            del vars(self)[name]
        else:
            self._modules.pop(name, None)
            delattr(self.origin, name)

    def _belongs_to_view(self, name: str) -> bool:
        is_method = callable(getattr(type(self), name, None))
        return is_method or name in vars(self) or 'origin' not in vars(self)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Replace a child, as SyncBN conversions do, or add one to the view only."""
        if name in self.origin._modules and not isinstance(module, ModuleView):
            self.origin._modules[name] = module
        self._modules[name] = module

    def train(self, mode: bool = True) -> Any:
        self.training = mode
        for name, child in self.named_children():
            if name not in self.origin._modules:
                child.train(mode)
        with keeping_requires_grad(map(self.origin.get_submodule, self._without)):
            self.origin.train(mode)
        return self

    def before_loading(self, state: dict[str, Any], prefix: str) -> None:
        """Edit the ``state`` that is about to be loaded. By default, do nothing."""

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.origin._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        self.before_loading(state, prefix)
        names = self._modules.keys() - self.origin._modules.keys()
        added = tuple(f'{prefix}{name}.' for name in names)
        aside = {key: state.pop(key) for key in list(state) if key.startswith(added)}
        self.origin._load_from_state_dict(state, prefix, *args)
        state.update(aside)


@contextmanager
def keeping_requires_grad(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore ``requires_grad`` in ``modules`` on exit.

    A task's ``frozen_stages`` would change it for the main task too.
    """
    before = {p: p.requires_grad for module in modules for p in module.parameters()}
    yield
    for parameter, requires_grad in before.items():
        parameter.requires_grad = requires_grad


def module_dict(modules: Mapping[str, nn.Module]) -> nn.ModuleDict:
    """Build a ``ModuleDict`` that takes any name, even ``'train'``.

    A dot in a name becomes ``%2E``.
    """
    holder = nn.ModuleDict()
    holder._modules.update({key_of(name): module for name, module in modules.items()})
    return holder


def buffer_dict(buffers: Mapping[str, Tensor]) -> nn.Module:
    """Build a module that holds ``buffers``, under keys like ``module_dict``'s."""
    holder = nn.Module()
    holder._buffers.update({key_of(name): one for name, one in buffers.items()})
    return holder


def key_of(name: str) -> str:
    """Return the key under which ``module_dict`` stores ``name``."""
    return name.replace('%', '%25').replace('.', '%2E')


def find_module(root: nn.Module, path: str) -> nn.Module | None:
    """Return the module at a dotted ``path``, or ``None``."""
    try:
        return root.get_submodule(path) if path else None
    except AttributeError:
        return None


def put_module(root: nn.Module, path: str, module: nn.Module) -> None:
    """Replace the module at a dotted ``path``."""
    parent, _, name = path.rpartition('.')
    setattr(root.get_submodule(parent), name, module)


def exchange_buffer(first: nn.Module, second: nn.Module, name: str) -> None:
    """Swap the values of the buffer ``name`` between two modules.

    The tensors stay in place, since a compiled graph would not see a new tensor.
    """
    here, there = first.get_buffer(name), second.get_buffer(name)
    here.data, there.data = there.data, here.data


def layer_pairs(first: nn.Module, second: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yield two modules, and each two of their layers that are at the same path."""
    yield first, second
    for name, child in first._modules.items():
        if child is not None and (other := second._modules.get(name)) is not None:
            yield from layer_pairs(child, other)


def tie_weights(layer: nn.Module, main_layer: nn.Module) -> None:
    """Make one layer use another's weights, and keep its own running statistics."""
    parameters = main_layer._parameters
    # The table itself, since FSDP and `functional_call` replace what is in it.
    if parameters and layer._parameters is not parameters:
        for name in layer._parameters:
            parameters.setdefault(name, None)  # such as a bias that neither has
        layer._parameters = parameters
    for name, buffer in main_layer._buffers.items():
        is_statistic = name in STATISTICS and has_statistics(main_layer)
        if not (is_statistic or name in main_layer._non_persistent_buffers_set):
            layer._buffers[name] = buffer


def without_weights(norm: Any) -> nn.Module:
    """Return a norm layer of the same kind that has just ``norm``'s own statistics."""
    bare = copy.copy(norm)
    bare._parameters, bare._modules = dict.fromkeys(norm._parameters), {}
    bare.affine = False
    return bare


def following(norm: Any, bare: Any) -> nn.Module:
    """Return ``norm``, converted as its layer ``without_weights`` has been since."""
    if bare._buffers is norm._buffers:
        return norm
    converted = copy.copy(bare)
    converted._parameters = norm._parameters
    converted.affine, converted.training = norm.affine, norm.training
    return converted


def move_tensors(module: nn.Module, function: Any) -> None:
    """Do to ``module`` what ``to`` and its like do, with their ``function``."""
    module._apply(function)
