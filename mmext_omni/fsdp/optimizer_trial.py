"""Tries an optimizer on shards, since one that takes a norm may see only a part."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed.collectives import on_any_rank
from ..utils.errors import ConfigError, describe_error_briefly
from ..utils.settings import type_name
from .shares import fill_share

_STEPS = 3
_TOLERANCE = 1e-3


def check_steps_alike(optimizer: Optimizer, mesh: Any) -> None:
    """Refuse an optimizer that steps differently on shards. A collective."""
    from torch.distributed.tensor import DTensor, Shard, zeros

    if getattr(optimizer, 'is_elementwise', False):
        return
    name = type_name(optimizer)
    rows = 4 * mesh.size() + 1
    values = torch.randn(
        1 + _STEPS, rows, 6, generator=torch.Generator().manual_seed(0)
    )
    # So that no rank's part has the norm of another's, in weights or in gradients.
    values[0] *= torch.linspace(0.1, 3, rows)[:, None]
    values = values.to(mesh.device_type)
    try:
        expected, _ = _after_steps(optimizer, list(values))
    except Exception as error:
        raise ConfigError(
            f'OmniFSDP cannot try {name} on shards ({describe_error_briefly(error)}). '
            'If it treats each element of a parameter by itself, give its class '
            'is_elementwise = True. Otherwise train with DDP.'
        ) from error
    parts = (zeros(rows, 6, device_mesh=mesh, placements=[Shard(0)]) for _ in values)
    try:
        moved, state = _after_steps(optimizer, list(map(fill_share, parts, values)))
        missed = (moved.full_tensor() - expected).norm() / (expected - values[0]).norm()
        layouts = {(v.shape, v.placements) for v in state if isinstance(v, DTensor)}
        fails = missed > _TOLERANCE or layouts - {(moved.shape, moved.placements)}
        cause = 'moves a sharded parameter otherwise than a whole one'
    except Exception as error:
        fails = True
        cause = f'fails on a sharded parameter ({describe_error_briefly(error)})'
    if any(on_any_rank([bool(fails)])):
        raise ConfigError(
            f'OmniFSDP does not work with {name}, which {cause}. Use one such as AdamW '
            'or SGD, or train with DDP.'
        )


def _after_steps(optimizer: Optimizer, tensors: list[Tensor]) -> tuple[Any, list[Any]]:
    """Step a new optimizer like ``optimizer``, and return its parameter and state.

    ``tensors`` holds the parameter's first value, and then its gradient at each step.
    """
    parameter = nn.Parameter(tensors[0].clone())
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {k: v for k, v in optimizer.defaults.items() if k in accepted}
    if settings.get('lr') is not None:
        settings['lr'] = 0.1  # a step that rounding cannot hide
    trial = type(optimizer)([parameter], **settings)
    for gradient in tensors[1:]:
        parameter.grad = gradient.clone()
        trial.step()
    return parameter.detach(), list(trial.state[parameter].values())
