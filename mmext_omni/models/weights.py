"""Reads a checkpoint's weights, and compares them with a model's."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from ..errors import CheckpointError

State = dict[str, Any]


def weights_in(checkpoint: Mapping[str, Any]) -> State:
    """A checkpoint's weights, as the Runner would load them."""
    stored = checkpoint.get('state_dict', checkpoint)
    weights: Any = OrderedDict(
        (k.removeprefix('module.'), v) for k, v in stored.items()
    )
    vars(weights).update(getattr(stored, '__dict__', {}))  # the layers' versions
    return weights


def matching(state: State, module: nn.Module, prefix: str = '') -> list[str]:
    """The keys of ``module`` that ``state`` has under ``prefix``, in the same shape."""
    return [
        key
        for key, value in module.state_dict().items()
        if getattr(state.get(prefix + key), 'shape', ()) == getattr(value, 'shape', ())
        and prefix + key in state
    ]


def lacking(state: State, module: nn.Module, prefix: str) -> list[str]:
    """The parameters of ``module`` that loading ``state`` would leave as they are."""

    def shape(tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.shape) or (1,)  # as FSDP keeps a scalar

    return [
        key
        for key, value in module.named_parameters()
        if prefix + key not in state
        or not (is_lazy(value) or shape(state[prefix + key]) == shape(value))
    ]


def check_some_match(
    what: str, state: State, module: nn.Module, prefix: str = ''
) -> None:
    """Refuse weights of which ``module`` would take none."""
    if not matching(state, module, prefix) and (own := module.state_dict()):
        found = f'begin with {next(iter(state))!r}' if state else 'are none'
        raise CheckpointError(
            f"{what} matches nothing: its keys {found}, and the model's with "
            f'{next(iter(own))!r}. Name a checkpoint of this model. For the weights of '
            "one part, give that part init_cfg=dict(type='Pretrained', ...)."
        )
