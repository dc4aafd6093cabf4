"""The private parts of optimizers and their wrappers."""

from __future__ import annotations

import inspect
import math
from typing import Any

from mmengine.optim import OptimWrapperDict
from torch import Tensor
from torch.optim import Optimizer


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


def without_dynamo(kind: Any) -> Any:
    """An optimizer class that is built without importing torch's compiler.

    That takes seconds, and only serves to keep ``add_param_group`` from being compiled.
    """
    if getattr(kind, 'add_param_group', None) is not Optimizer.add_param_group:
        return kind
    plain = inspect.unwrap(Optimizer.add_param_group)
    return type(kind.__name__, (kind,), dict(add_param_group=plain))
