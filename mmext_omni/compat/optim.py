"""The private parts of optimizers, their wrappers and their schedulers."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch import Tensor

from ..utils.patching import overriding
from ..utils.settings import values_of


def accumulation(wrapper: OptimWrapper) -> int:
    """Return the number of steps in an accumulation window.

    For several optimizers, it is the shortest window at whose end they all step.
    """
    if isinstance(wrapper, OptimWrapperDict):
        return math.lcm(*map(accumulation, wrapper.values()))
    return getattr(wrapper, '_accumulative_counts', 1)


def backward_passes(wrapper: OptimWrapper) -> int:
    """Return the backward passes that a single wrapper has counted."""
    return getattr(wrapper, '_inner_count', 0)


def set_backward_passes(wrapper: OptimWrapper, count: int) -> None:
    """Set the number of backward passes that a single wrapper has counted."""
    wrapper._inner_count = count


def has_unapplied_gradients(wrapper: OptimWrapper) -> bool:
    """Return whether a single wrapper is inside an accumulation window."""
    return accumulation(wrapper) > 1 and not wrapper.should_update()


def is_about_lost_gradients(record: logging.LogRecord) -> bool:
    """Recognise the wrapper's warning that a resume loses a window's gradients."""
    return str(record.msg).startswith('Resumed iteration number is not divisible')


@contextmanager
def without_optimizer_step(wrapper: OptimWrapper) -> Iterator[None]:
    """Make ``train_step`` only add to the gradients while the context is open.

    A single wrapper then counts no step, synchronises no ranks and updates no weight.
    """
    passes = backward_passes(wrapper)
    no_ops = dict(step=_do_nothing, zero_grad=_do_nothing)
    with (
        overriding(wrapper.optimizer, **no_ops),
        overriding(wrapper, should_update=_never, should_sync=_never, **no_ops),
        overriding(wrapper, update_params=partial(_only_backward, wrapper)),
    ):
        try:
            yield
        finally:
            set_backward_passes(wrapper, passes)


def _only_backward(
    wrapper: OptimWrapper, loss: Tensor, *_: object, **__: object
) -> None:
    wrapper.backward(wrapper.scale_loss(loss))


def _never() -> bool:
    return False


def _do_nothing(*_: object, **__: object) -> None:
    pass


def optimizers_of(wrapper: OptimWrapper) -> dict[str, OptimWrapper]:
    """Return the single wrappers in ``wrapper`` by name. A lone one's is ``''``."""
    is_dict = isinstance(wrapper, OptimWrapperDict)
    return dict(wrapper.items()) if is_dict else {'': wrapper}


def is_spread_over_ranks(wrapper: object) -> bool:
    """Return whether ``wrapper`` is built, and has a ``ZeroRedundancyOptimizer``."""
    return isinstance(wrapper, OptimWrapper) and bool(_zero_optimizers(wrapper))


@contextmanager
def gathered_for_saving(wrapper: OptimWrapper) -> Iterator[None]:
    """Gather each ZeRO optimizer's state on rank 0. A collective.

    While the context is open, rank 0 can take ``wrapper.state_dict()`` alone.
    """
    with ExitStack() as stack:
        for optimizer in _zero_optimizers(wrapper):
            optimizer.consolidate_state_dict()
            # mmengine's subclass would do it again, with only rank 0 there.
            stack.enter_context(
                overriding(optimizer, consolidate_state_dict=lambda: None)
            )
        yield


def _zero_optimizers(wrapper: OptimWrapper) -> list[Any]:
    optimizers = (single.optimizer for single in optimizers_of(wrapper).values())
    return [
        optimizer
        for optimizer in optimizers
        if hasattr(optimizer, 'consolidate_state_dict')
    ]


def schedulers_of(runner: Runner) -> list[Any]:
    """List the built schedulers of all optimizers."""
    schedulers = runner.param_schedulers or []
    if isinstance(schedulers, dict):
        return [scheduler for part in schedulers.values() for scheduler in part]
    return schedulers


def has_built_optimizer(runner: Runner) -> bool:
    """Return whether the Runner has built its optimizer and its schedulers.

    A test or a validation builds neither.
    """
    has_configs = values_of('type', runner.param_schedulers)
    return isinstance(runner.optim_wrapper, OptimWrapper) and not has_configs


def monitored_keys(watchers: Iterable[object]) -> list[str]:
    """List the metric keys that plateau schedulers or early-stopping hooks watch."""
    keys = (getattr(watcher, 'monitor', None) for watcher in watchers)
    return list(dict.fromkeys(filter(None, keys)))
