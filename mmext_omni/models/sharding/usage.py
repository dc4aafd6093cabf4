"""Notices ranks that train different parameters, whose gradients FSDP would add up."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...errors import ConfigError


def checking_usage(backward: Callable[..., None], model: nn.Module) -> Any:
    """``backward``, followed by a comparison of the ranks. Both are collectives."""
    names, parameters = zip(*model.named_parameters())
    group = dist.new_group(backend='gloo')  # so that it never waits for a GPU

    def checked(*args: object, **kwargs: object) -> None:
        # Not by `grad`, which may be from an earlier step of an accumulation window.
        used: set[torch.Tensor] = set()
        with ExitStack() as hooks:
            for one in (one for one in parameters if one.requires_grad):
                hooks.enter_context(one.register_post_accumulate_grad_hook(used.add))
            backward(*args, **kwargs)
        users = torch.tensor([one in used for one in parameters], dtype=torch.int32)
        dist.all_reduce(users, group=group)
        if uneven := (users % dist.get_world_size()).nonzero().flatten().tolist():
            raise ConfigError(
                f'only some ranks have used {names[uneven[0]]} in this step, and '
                'OmniFSDP needs all to use the same. Let every batch reach it, if only '
                'with a factor of 0, or train with DDP.'
            )

    return checked
