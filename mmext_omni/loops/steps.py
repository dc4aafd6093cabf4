"""Hands one step's batches to the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from mmengine.optim import OptimWrapperDict
from torch import Tensor

from ..compat.optim import backward_without_counting
from ..context import using_source
from ..errors import ConfigError
from ..loading.feed import Step
from ..mixing import JointMix, Mix

LogVars = Mapping[str, Any]


class StepLogs(NamedTuple):
    """What a step logs under the plain keys, and for each source that it can."""

    plain: LogVars | None
    by_source: Mapping[str, LogVars | None]


def check_optimizer(mix: Mix, optim_wrapper: Any) -> None:
    """Refuse an optimizer wrapper that ``mix`` cannot drive."""
    if mix.combine == 'sum' and isinstance(optim_wrapper, OptimWrapperDict):
        raise ConfigError(
            f"combine='sum' needs one optimizer, but there are {len(optim_wrapper)}. "
            "Use combine='dict', and sum the losses in the model's train_step."
        )


def present(step: Step, combine: str | None) -> tuple[str | None, Any]:
    """The source and the batch that the model, and the hooks, are given first."""
    if combine == 'tuple':
        return None, tuple(step.batches)
    if combine == 'dict':
        return None, dict(zip(step.sources, step.batches))
    return None if combine == 'concat' else step.sources[0], step.batches[0]


def run_step(step: Step, mix: Mix, model: Any, optim_wrapper: Any) -> StepLogs:
    """Train on ``step``."""
    if isinstance(mix, JointMix) and mix.combine == 'sum':
        return _run_summed(step, mix.loss_factors, model, optim_wrapper)
    source, batch = present(step, mix.combine)
    log_vars = _train_step(source, batch, model, optim_wrapper)
    return StepLogs(log_vars, {} if source is None else {source: log_vars})


def _train_step(source: str | None, batch: Any, model: Any, optim_wrapper: Any) -> Any:
    try:
        with using_source(source):
            return model.train_step(batch, optim_wrapper=optim_wrapper)
    except RuntimeError as error:
        if 'Expected to have finished reduction' not in str(error):
            raise
        raise ConfigError(
            'some parameters got no gradient in the last step, as happens with a head '
            'per source. Set find_unused_parameters=True at the top of the config or, '
            'if the config has a model_wrapper_cfg, inside that.'
        ) from error


def _run_summed(
    step: Step, factors: Sequence[float], model: Any, optim_wrapper: Any
) -> StepLogs:
    plain: dict[str, Any] = {}
    by_source = {}
    for source, batch, factor in zip(step.sources, step.batches, factors):
        part = _PartOfStep(optim_wrapper, factor, is_last=source == step.sources[-1])
        log_vars = _train_step(source, batch, model, part) or {}
        by_source[source] = log_vars = {k: detach(v) for k, v in log_vars.items()}
        for key, value in log_vars.items():
            if 'loss' in key:  # mmengine's test for what is trained on
                plain[key] = plain.get(key, 0) + factor * value
            else:
                plain.setdefault(key, value)
    return StepLogs(plain, by_source)


def detach(value: Any) -> Any:
    """``value``, without a hold on its autograd graph."""
    return value.detach() if isinstance(value, Tensor) else value


class _PartOfStep:
    """Stands in for the optimizer wrapper during one source's part of a summed step."""

    def __init__(self, wrapper: Any, factor: float, is_last: bool) -> None:
        self._wrapper = wrapper
        self._factor = factor
        self._is_last = is_last

    @contextmanager
    def optim_context(self, model: Any) -> Iterator[None]:
        defer_sync = not self._is_last and hasattr(model, 'no_sync')
        with (
            model.no_sync() if defer_sync else nullcontext(),
            self._wrapper.optim_context(model),
        ):
            yield

    def update_params(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._is_last:
            self._wrapper.update_params(loss * self._factor, *args, **kwargs)
        else:
            backward_without_counting(self._wrapper, loss * self._factor)

    def __getattr__(self, name: str) -> Any:
        if name in ('backward', 'step', 'zero_grad'):
            raise ConfigError(
                f"combine='sum' needs a train_step that calls update_params, but this "
                f"one calls {name}. Use combine='dict', and sum the losses there."
            )
        return getattr(self._wrapper, name)
