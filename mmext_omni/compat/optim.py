"""The private parts of optimizers and their wrappers."""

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


@contextmanager
def without_optimizer_step(wrapper: OptimWrapper) -> Iterator[None]:
    """Let ``train_step`` only add to the gradients inside.

    A single wrapper then counts no step, synchronises no ranks and updates no weight.
    """
    passes, idle = (
        backward_passes(wrapper),
        dict(step=_do_nothing, zero_grad=_do_nothing),
    )
    with (
        overriding(wrapper.optimizer, **idle),
        overriding(wrapper, should_update=_never, should_sync=_never, **idle),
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
                overriding(optimizer, consolidate_state_dict=lambda: None)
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


def monitored_keys(watchers: Iterable[object]) -> list[str]:
    """List the metrics that plateau schedulers, or hooks such as early stopping, watch."""
    keys = (getattr(watcher, 'monitor', None) for watcher in watchers)
    return list(dict.fromkeys(filter(None, keys)))
