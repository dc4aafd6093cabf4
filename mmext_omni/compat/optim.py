"""The optimizer wrapper's private counters of gradient accumulation."""

from __future__ import annotations

import math
from typing import Any

from mmengine.optim import OptimWrapperDict
from torch import Tensor


def accumulation(wrapper: Any) -> int:
    """The steps in an accumulation window; for several optimizers, in a common one."""
    if isinstance(wrapper, OptimWrapperDict):
        return math.lcm(*map(accumulation, wrapper.values()))
    return getattr(wrapper, '_accumulative_counts', 1)


def backward_without_counting(wrapper: Any, loss: Tensor) -> None:
    """Add a gradient to the current step. ``backward`` alone would count a new one."""
    count = wrapper._inner_count
    wrapper.backward(wrapper.scale_loss(loss))
    wrapper._inner_count = count
