"""Takes this rank's share of whole tensors that are loaded into a sharded model."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def fill_share(sharded: Any, whole: Tensor) -> Any:
    """Copy into ``sharded`` its part of ``whole``. No other rank takes part."""
    mesh = sharded.device_mesh
    rows = math.ceil(len(sharded) / mesh.size())
    share = whole.reshape(sharded.shape)[rows * mesh.get_local_rank() :][:rows]
    with torch.no_grad():
        sharded.to_local().copy_(share)
    return sharded


def fits(value: object, parameter: Tensor) -> bool:
    """Return whether ``value`` has the shape of ``parameter``.

    A sharded scalar has one dimension.
    """
    return isinstance(value, Tensor) and (value.shape or (1,)) == parameter.shape


def take_whole_states(model: nn.Module) -> None:
    """Let a sharded model load a plain ``state_dict``.

    Otherwise it would take only the buffers.
    """
    for module in model.modules():
        if shards := dict(module.named_parameters(recurse=False)):
            module.register_load_state_dict_pre_hook(partial(_load, shards))


def _load(
    shards: dict[str, nn.Parameter],
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    *_: object,
) -> None:
    for name, sharded in shards.items():
        key = prefix + name
        value = state.get(key)
        if fits(value, sharded) and not isinstance(value, type(sharded)):
            fill_share(sharded, state[key])
            # In an evaluation, the module has a gathered copy, which must follow too.
            is_gathered = type(getattr(module, name)) is nn.Parameter
            state[key] = state[key].reshape(sharded.shape) if is_gathered else sharded
