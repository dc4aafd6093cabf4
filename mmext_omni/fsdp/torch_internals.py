"""Uses the private parts of FSDP2, without importing it on a torch that lacks it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmengine.device import get_device

from ..compat.distributed import check_torch_version
from ..utils.patching import overriding


def check_torch_can_shard(way_out: str) -> None:
    """Refuse a torch without a public FSDP2, or one in which it goes wrong.

    Before 2.9, gloo sums where FSDP asks it for a mean, and says nothing.
    """
    if get_device() == 'cpu':
        check_torch_version((2, 9), 'OmniFSDP on CPUs', way_out)
    check_torch_version((2, 6), 'OmniFSDP', way_out)


def gather_for(module: torch.nn.Module, unit: Any) -> None:
    """Make a pass through ``module`` gather ``unit``, whose parameters it uses."""
    state = unit._get_fsdp_state()
    module.register_forward_pre_hook(state._pre_forward, prepend=True, with_kwargs=True)
    module.register_forward_hook(state._post_forward)


@contextmanager
def suspended(units: Iterable[Any]) -> Iterator[None]:
    """Gather ``units`` in a ``with`` block, where their forward is no collective.

    FSDP's hooks stand aside for a recomputation, which is what this poses as. With
    ``reshard_after_forward=False``, they would still note each rank's forward passes,
    and prefetch by those notes in the next backward pass.
    """
    with ExitStack() as stack:
        for unit in units:
            unit.unshard()
            stack.callback(unit.reshard)
            state = unit._get_fsdp_state()
            stages = type(state._training_state)
            stack.enter_context(overriding(state, _training_state=stages.PRE_BACKWARD))
            if group := state._fsdp_param_group:  # for hooks that read or load a state
                stack.enter_context(overriding(group, _to_sharded=lambda: None))
                for parameter in group.fsdp_params:
                    stack.enter_context(
                        overriding(parameter, reset_sharded_param=lambda: None)
                    )
        yield


def version_of(tensor: torch.Tensor) -> int:
    """Return the number of writes to ``tensor``."""
    return tensor._version
