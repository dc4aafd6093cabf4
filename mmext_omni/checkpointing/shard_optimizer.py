"""Moves an optimizer, with its state, from whole parameters to their shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor

from .shard_loading import Unread, read_into


def follow_shards(wrapper: OptimWrapper, successors: Mapping[Tensor, Tensor]) -> None:
    """``successors`` has each former parameter's. A collective."""
    optimizer = wrapper.optimizer
    for group in optimizer.param_groups:
        group['params'] = [successors[one] for one in group['params']]
    unread: dict[Path, dict[str, Tensor]] = defaultdict(dict)
    for former, parameter in successors.items():
        if state := optimizer.state.pop(former, None):
            optimizer.state[parameter] = _share_of(state, parameter, unread)
    for folder, tensors in unread.items():
        read_into(tensors, folder)
    if wrapper.clip_grad_kwargs:
        wrapper.clip_func = partial(_clip, wrapper.clip_func)


def _share_of(
    state: Mapping[str, Any], parameter: Any, unread: dict[Path, dict[str, Tensor]]
) -> dict[str, Any]:
    from torch.distributed.tensor import distribute_tensor

    own = dict(state)
    for key, value in state.items():
        if isinstance(value, Unread):
            own[key] = unread[value.folder][value.key] = torch.zeros_like(parameter)
        elif key != 'step' and _is_shaped_as(value, parameter):
            layout = parameter.device_mesh, parameter.placements
            own[key] = distribute_tensor(value.reshape(parameter.shape), *layout)
    return own


def _is_shaped_as(value: object, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.shape or (1,)) == parameter.shape


def _clip(clip: Callable[..., Any], *args: object, **kwargs: object) -> Tensor | None:
    """The norm that is logged would be that of this rank's share."""
    norm = clip(*args, **kwargs)
    return None if norm is None else norm.full_tensor()
