"""The private parts of optimizers and their wrappers."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch import Tensor

from ..settings import Settings, values_of
from .ancestry import is_stock
from .patching import overriding

#: Where mmengine's schedulers keep a value for each parameter group.
_PER_GROUP = ('base_values', '_last_value', 'min_values')


def accumulation(wrapper: OptimWrapper) -> int:
    """The steps in an accumulation window; for several optimizers, in a common one."""
    if isinstance(wrapper, OptimWrapperDict):
        return math.lcm(*map(accumulation, wrapper.values()))
    return getattr(wrapper, '_accumulative_counts', 1)


def backward_passes(wrapper: OptimWrapper) -> int:
    """Return the backward passes that a single wrapper has counted."""
    return getattr(wrapper, '_inner_count', 0)


def set_backward_passes(wrapper: OptimWrapper, count: int) -> None:
    """Set what ``backward_passes`` returns."""
    wrapper._inner_count = count


def has_unapplied_gradients(wrapper: OptimWrapper) -> bool:
    """Return whether a single wrapper is inside an accumulation window."""
    return accumulation(wrapper) > 1 and not wrapper.should_update()


def is_about_lost_gradients(record: logging.LogRecord) -> bool:
    """Recognise the wrapper's warning that a resume loses a window's gradients."""
    return str(record.msg).startswith('Resumed iteration number is not divisible')


def backward_without_counting(wrapper: OptimWrapper, loss: Tensor) -> None:
    """Add a gradient to the current step. ``backward`` alone would count a new one."""
    count = wrapper._inner_count
    wrapper.backward(wrapper.scale_loss(loss))
    wrapper._inner_count = count


def optimizers_of(wrapper: OptimWrapper) -> dict[str, OptimWrapper]:
    """The single wrappers in ``wrapper`` by name; ``''`` if it is one itself."""
    is_dict = isinstance(wrapper, OptimWrapperDict)
    return dict(wrapper.items()) if is_dict else {'': wrapper}


def is_spread_over_ranks(wrapper: object) -> bool:
    """Whether it is built, and has a ``ZeroRedundancyOptimizer``."""
    return isinstance(wrapper, OptimWrapper) and bool(_spread_optimizers(wrapper))


@contextmanager
def gathered_for_saving(wrapper: OptimWrapper) -> Iterator[None]:
    """Inside, rank 0 can take its ``state_dict`` alone. A collective."""
    with ExitStack() as stack:
        for optimizer in _spread_optimizers(wrapper):
            optimizer.consolidate_state_dict()
            # mmengine's subclass would do it again, with only rank 0 there.
            stack.enter_context(
                overriding(optimizer, 'consolidate_state_dict', lambda: None)
            )
        yield


def _spread_optimizers(wrapper: OptimWrapper) -> list[Any]:
    optimizers = (one.optimizer for one in optimizers_of(wrapper).values())
    return [one for one in optimizers if hasattr(one, 'consolidate_state_dict')]


def schedulers_of(runner: Runner) -> list[Any]:
    """The built schedulers of all optimizers."""
    schedulers = runner.param_schedulers or []
    if isinstance(schedulers, dict):
        return [one for part in schedulers.values() for one in part]
    return schedulers


def has_built_optimizer(runner: Runner) -> bool:
    """Whether it has that, and its schedulers, which a test or a validation has not."""
    has_configs = values_of('type', runner.param_schedulers)
    return isinstance(runner.optim_wrapper, OptimWrapper) and not has_configs


def take_stored_groups(wrapper: OptimWrapper, state: Settings) -> None:
    """Give it the groups of a ``state_dict``, with its own parameters if they fit."""
    groups, stored = wrapper.optimizer.param_groups, state['param_groups']
    fits = len(groups) == len(stored)
    groups[:] = [
        dict(group, params=groups[number]['params'] if fits else [])
        for number, group in enumerate(stored)
    ]
    wrapper.base_param_settings = state.get('base_param_settings')


def treats_groups_alike(scheduler: object) -> bool:
    """Whether a built scheduler is known to keep equal groups equal."""
    floors = getattr(scheduler, 'min_values', ())
    return is_stock(type(scheduler)) and len(set(floors)) < 2


def keep_groups(
    wrapper: OptimWrapper, kept: list[int], schedulers: Sequence[Any]
) -> None:
    """Drop all other groups, also from ``schedulers`` of mmengine that are built."""
    groups = wrapper.optimizer.param_groups
    for scheduler in schedulers:
        for key in set(_PER_GROUP) & set(vars(scheduler)):
            values = getattr(scheduler, key)  # whose last may be the base group's
            setattr(scheduler, key, [values[n] for n in kept] + values[len(groups) :])
    groups[:] = [groups[number] for number in kept]
