"""Gives a dry run another world size, and fewer parameter groups.

These set private attributes of mmengine and torch, which only the preview needs.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from mmengine.dist import get_world_size, is_distributed
from mmengine.optim import OptimWrapper

from ..compat.ancestry import is_stock
from ..utils.errors import ConfigError
from ..utils.settings import Settings

#: Where mmengine's schedulers keep a value for each parameter group.
_PER_GROUP = ('base_values', '_last_value', 'min_values')


@contextmanager
def pretend_ranks(world_size: int, rank: int = 0) -> Iterator[None]:
    """Act as ``rank`` of ``world_size`` within the context.

    Samplers ask torch for the world size directly, so this fakes a process group.
    """
    if world_size == get_world_size():
        yield
        return
    if is_distributed():
        raise ConfigError(
            f'cannot pretend to have {world_size} GPUs inside a real process group of '
            f'{get_world_size()}. Run the preview in a process of its own.'
        )
    from torch.testing._internal.distributed import fake_pg  # registers 'fake'

    excepthook = sys.excepthook  # which torch wraps, to prefix the rank
    dist.init_process_group(
        'fake', rank=rank, world_size=world_size, store=fake_pg.FakeStore()
    )
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook


def take_stored_groups(wrapper: OptimWrapper, state: Settings) -> None:
    """Give ``wrapper`` the parameter groups of a ``state_dict``.

    They keep the wrapper's parameters if there are as many groups as before.
    """
    groups, stored = wrapper.optimizer.param_groups, state['param_groups']
    fits = len(groups) == len(stored)
    groups[:] = [
        dict(group, params=groups[number]['params'] if fits else [])
        for number, group in enumerate(stored)
    ]
    wrapper.base_param_settings = state.get('base_param_settings')


def treats_groups_alike(scheduler: object) -> bool:
    """Return whether a built scheduler is known to keep equal groups equal."""
    floors = getattr(scheduler, 'min_values', ())
    return is_stock(type(scheduler)) and len(set(floors)) < 2


def keep_groups(
    wrapper: OptimWrapper, kept: list[int], schedulers: Sequence[Any]
) -> None:
    """Keep only the groups ``kept``, in ``wrapper`` and in built ``schedulers``."""
    groups = wrapper.optimizer.param_groups
    for scheduler in schedulers:
        for key in set(_PER_GROUP) & set(vars(scheduler)):
            values = getattr(scheduler, key)  # the last may be the base group's
            setattr(scheduler, key, [values[n] for n in kept] + values[len(groups) :])
    groups[:] = [groups[number] for number in kept]
