"""Moves an optimizer, with its state, from whole parameters to their shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor

from ..state.shards import Unread, read_into
from .shares import fill_share, fits


@dataclass(frozen=True)
class _OnHost:
    tensor: Tensor


def hold_back_moments(checkpoint: Mapping[str, Any]) -> None:
    """Wrap the moments in a checkpoint, so that they stay on the host.

    Otherwise the optimizer would copy a plain file's moments, whole, to its device.
    """
    for state in checkpoint.get('optimizer', {}).get('state', {}).values():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim and key != 'step':
                state[key] = _OnHost(value)


def follow_shards(wrapper: OptimWrapper, successors: Mapping[Tensor, Tensor]) -> None:
    """Point an optimizer and its state at the sharded parameters.

    ``successors`` maps each whole parameter to its sharded parameter.
    """
    optimizer = wrapper.optimizer
    for group in optimizer.param_groups:
        group['params'] = [successors[whole] for whole in group['params']]
    unread: dict[Path, dict[str, Tensor]] = defaultdict(dict)
    for whole, parameter in successors.items():
        if state := optimizer.state.pop(whole, None):
            optimizer.state[parameter] = _share_of(state, parameter, unread)
    for folder, tensors in unread.items():
        read_into(tensors, folder)
    if wrapper.clip_grad_kwargs:
        wrapper.clip_func = partial(_clip, wrapper.clip_func)


def _share_of(
    state: Mapping[str, Any], parameter: Any, unread: dict[Path, dict[str, Tensor]]
) -> dict[str, Any]:
    share = {k: v.tensor if isinstance(v, _OnHost) else v for k, v in state.items()}
    for key, value in share.items():
        if isinstance(value, Unread):
            share[key] = unread[value.folder][value.key] = torch.zeros_like(parameter)
        elif key != 'step' and fits(value, parameter):
            share[key] = fill_share(torch.zeros_like(parameter), value)
    return share


def _clip(clip: Callable[..., Any], *args: object, **kwargs: object) -> Tensor | None:
    """Clip the gradients, and return their whole norm, not this rank's part."""
    norm = clip(*args, **kwargs)
    return None if norm is None else norm.full_tensor()
