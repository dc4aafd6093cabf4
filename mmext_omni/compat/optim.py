"""The private parts of optimizers and their wrappers."""

from __future__ import annotations

import math
from typing import Any

from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch import Tensor

from ..settings import values_of


def accumulation(wrapper: OptimWrapper) -> int:
    """The steps in an accumulation window; for several optimizers, in a common one."""
    if isinstance(wrapper, OptimWrapperDict):
        return math.lcm(*map(accumulation, wrapper.values()))
    return getattr(wrapper, '_accumulative_counts', 1)


def backward_without_counting(wrapper: OptimWrapper, loss: Tensor) -> None:
    """Add a gradient to the current step. ``backward`` alone would count a new one."""
    count = wrapper._inner_count
    wrapper.backward(wrapper.scale_loss(loss))
    wrapper._inner_count = count


def optimizers_of(wrapper: OptimWrapper) -> dict[str, OptimWrapper]:
    """The single wrappers in ``wrapper`` by name; ``''`` if it is one itself."""
    is_dict = isinstance(wrapper, OptimWrapperDict)
    return dict(wrapper.items()) if is_dict else {'': wrapper}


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
