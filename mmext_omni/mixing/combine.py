"""The ways in which an iteration's batches make steps, one class for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch import Tensor

from ..compat.optim import without_optimizer_step
from ..utils.context import using_row_sources, using_source
from ..utils.errors import ConfigError, add_note, check_choice
from ..utils.patching import intercepting
from .amounts import read_amounts
from .base import Mix

T = TypeVar('T')
LogVars = Mapping[str, Any]
#: Advice for DDP's errors, by a phrase of the error.
_DDP_ADVICE = {
    'Expected to have finished reduction': (
        'some parameters got no gradient in the last step, as happens with a head per '
        'source. Set find_unused_parameters=True at the top of the config or, if the '
        'config has a model_wrapper_cfg, inside that. It needs with_cp=False.'
    ),
    'Expected to mark a variable ready only once': (
        'a parameter got its gradient twice in one step. With a head per source and '
        'find_unused_parameters, that comes from reentrant activation checkpointing. '
        'Set with_cp=False, or let the model call torch.utils.checkpoint with '
        'use_reentrant=False. static_graph=True does not work with a head per source.'
    ),
}


class Step(NamedTuple):
    """A step's sources, with a batch for each, or one for all if collated together."""

    sources: Sequence[str]
    #: The rows of each source; ``None`` for a stream.
    rows: Sequence[Sequence[object] | None]
    batches: Sequence[object]

    @classmethod
    def joining(cls, steps: Sequence[Step]) -> Step:
        """Return one step with the batches of all ``steps``."""
        return cls(
            [name for step in steps for name in step.sources],
            [rows for step in steps for rows in step.rows],
            [batch for step in steps for batch in step.batches],
        )

    def part(self, place: int) -> Step:
        """Return one source's part of a step that has a batch for each."""
        return Step([self.sources[place]], [self.rows[place]], [self.batches[place]])

    def describe(self) -> str:
        """Name the step's sources and rows, for a message."""
        return ' and '.join(
            f'source {name!r}' + ('' if rows is None else f', rows {list(rows)}')
            for name, rows in zip(self.sources, self.rows)
        )


class StepLogs(NamedTuple):
    """A step's log values: under the plain keys, and by source where that is known."""

    plain: LogVars | None
    by_source: Sequence[tuple[str, LogVars | None]]


class Trainable(Protocol):
    """A model, or an object that stands in for one."""

    def train_step(self, batch: object, /, optim_wrapper: object) -> Any: ...


class Combination:
    """Trains a step on each batch. Its subclasses make one step of all batches."""

    #: Whether all batches of an iteration make one step.
    joint = False
    #: Whether their samples are collated as one batch.
    collates_together = False
    #: Whether each forward pass has the batch of one source.
    keeps_sources_apart = True

    def __init__(self, mix: Mix, names: Sequence[str]) -> None:
        pass

    def split(self, batches: Sequence[T]) -> Sequence[Sequence[T]]:
        """Group an iteration's ``batches`` into steps."""
        return [batches] if self.joint else list(zip(batches))  # tuples of one

    def check_optimizer(self, optim_wrapper: OptimWrapper) -> None:
        """Refuse a wrapper that cannot be driven in this way."""

    def present(self, step: Step) -> tuple[str | None, object]:
        """Return the source and the batch that the model and the hooks get first."""
        return step.sources[0], step.batches[0]

    def train(self, step: Step, model: Trainable, wrapper: OptimWrapper) -> StepLogs:
        """Train on ``step``."""
        source, batch = self.present(step)
        log_vars = _train_step(step, source, batch, model, wrapper)
        return StepLogs(log_vars, [] if source is None else [(source, log_vars)])


class _Concat(Combination):
    joint = True
    collates_together = True
    keeps_sources_apart = False

    def present(self, step: Step) -> tuple[None, object]:
        return None, step.batches[0]

    def train(self, step: Step, model: Trainable, wrapper: OptimWrapper) -> StepLogs:
        parts = zip(step.sources, step.rows)
        with using_row_sources([name for name, rows in parts for _ in rows or ()]):
            return super().train(step, model, wrapper)


class _Tuple(Combination):
    joint = True
    keeps_sources_apart = False

    def present(self, step: Step) -> tuple[None, object]:
        return None, tuple(step.batches)


class _Dict(Combination):
    joint = True
    keeps_sources_apart = False

    def present(self, step: Step) -> tuple[None, object]:
        batches = dict(zip(step.sources, step.batches))
        if len(batches) < len(step.batches):
            raise ConfigError(
                f"the mix chose {list(step.sources)}, but combine='dict' holds one "
                "batch for each source. Use combine='tuple'."
            )
        return None, batches


class _Sum(Combination):
    joint = True

    def __init__(self, mix: Mix, names: Sequence[str]) -> None:
        weights = [1] * len(names) if mix.loss_weights is None else mix.loss_weights
        self._factors = dict(zip(names, read_amounts('loss_weights', weights, names)))

    def check_optimizer(self, optim_wrapper: OptimWrapper) -> None:
        if isinstance(optim_wrapper, OptimWrapperDict):
            raise ConfigError(
                "combine='sum' needs one optimizer, but there are "
                f"{len(optim_wrapper)}. Use combine='dict', and sum the losses in the "
                "model's train_step."
            )

    def train(self, step: Step, model: Trainable, wrapper: OptimWrapper) -> StepLogs:
        plain: dict[str, Any] = {}
        by_source = []
        for number, (source, rows, batch) in enumerate(zip(*step), 1):
            factor = self._factors[source]
            alone = Step([source], [rows], [batch])
            part = _PartOfStep(factor, is_last=number == len(step.batches))
            with part.applied_to(wrapper):
                log_vars = _train_step(alone, source, batch, model, wrapper) or {}
            log_vars = {key: detach(value) for key, value in log_vars.items()}
            by_source.append((source, log_vars))
            for key, value in log_vars.items():
                if 'loss' in key:  # mmengine's test for what is trained on
                    plain[key] = plain.get(key, 0) + factor * value
                else:
                    plain.setdefault(key, value)
        return StepLogs(plain, by_source)


#: The combinations, by the value of ``Mix.combine``.
COMBINATIONS: dict[str | None, type[Combination]] = {
    None: Combination,
    'concat': _Concat,
    'tuple': _Tuple,
    'dict': _Dict,
    'sum': _Sum,
}


def combination_of(mix: Mix, names: Sequence[str]) -> Combination:
    """Build the combination that ``mix`` asks for, for the sources in ``names``."""
    check_choice('combine', mix.combine, COMBINATIONS)
    return COMBINATIONS[mix.combine](mix, names)


def detach(value: T) -> T | Tensor:
    """Return ``value`` without a reference to its autograd graph."""
    return value.detach() if isinstance(value, Tensor) else value


def _train_step(
    step: Step, source: str | None, batch: object, model: Trainable, wrapper: object
) -> LogVars | None:
    try:
        with using_source(source):
            return model.train_step(batch, optim_wrapper=wrapper)
    except Exception as error:
        for symptom, advice in _DDP_ADVICE.items():
            if symptom in str(error):
                raise ConfigError(advice) from error
        add_note(error, f'This happened on a batch of {step.describe()}.')
        raise


class _PartOfStep:
    """One batch's part of a summed step. Only the last part updates the weights."""

    def __init__(self, factor: float, is_last: bool) -> None:
        self._factor, self._is_last = factor, is_last
        self._is_updating = False

    @contextmanager
    def applied_to(self, wrapper: OptimWrapper) -> Iterator[None]:
        """Make a ``train_step`` on ``wrapper`` train this part, in a ``with`` block."""
        with ExitStack() as stack:
            if not self._is_last:
                stack.enter_context(without_optimizer_step(wrapper))
            stack.enter_context(intercepting(wrapper, 'update_params', self._update))
            for name in ('backward', 'step', 'zero_grad'):
                check = partial(self._refuse_direct_call, name)
                stack.enter_context(intercepting(wrapper, name, check))
            yield

    def _update(
        self, update: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        self._is_updating = True
        update(loss * self._factor, *args, **kwargs)
        self._is_updating = False

    def _refuse_direct_call(
        self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_updating:
            raise ConfigError(
                f"combine='sum' needs a train_step that calls update_params, but this "
                f"one calls {name}. Use combine='dict', and sum the losses there."
            )
        return method(*args, **kwargs)
