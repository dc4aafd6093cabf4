"""Sets up each source's step: its task, its loss weight and BatchNorm's statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from mmengine.runner import Runner
from torch import Tensor

from ..compat.modules import unwrapped
from ..compat.optim import optimizers_of
from ..extension import MultiTaskModel
from ..planning.plan import Plan
from ..sources.routes import routes_of, serving
from ..utils.context import current_source
from ..utils.errors import ConfigError, check_choice
from ..utils.patching import intercepting
from ..utils.settings import type_name
from .norm_statistics import NormStatistics


class SourceSteps:
    """Stands in for the model when a ``Combination`` trains a step."""

    def __init__(self, runner: Runner, plan: Plan, norm_statistics: str | None) -> None:
        self._runner, self._plan = runner, plan
        self.norms = NormStatistics(
            unwrapped(runner.model), self._precedence(norm_statistics)
        )
        self._has_tasks = isinstance(unwrapped(runner.model), MultiTaskModel)
        sources = plan.sources.values()
        self._weights = {s.name: s.loss_weight for s in sources if s.loss_weight != 1}
        #: The sources whose ``loss_weight`` has not reached a backward pass yet.
        self._unused = set(self._weights)
        if not plan.combination.keeps_sources_apart:
            self._refuse_joint_forward(plan.mix.combine)

    def _precedence(self, first: str | None) -> list[str]:
        """Order the sources by their right to BatchNorm's running statistics."""
        plan, routes = self._plan, routes_of(self._runner.model)
        names = list(plan.sources)
        check_choice('norm_statistics', first, [None, 'all', *names])
        if first in names and not plan.combination.keeps_sources_apart:
            raise ConfigError(
                f'norm_statistics={first!r} needs each forward pass to have one '
                f'source, but combine={plan.mix.combine!r} gives it several. Remove it.'
            )
        if first not in (None, *names) or not plan.combination.keeps_sources_apart:
            return []
        first = first or plan.mix.target_source
        leads = [routes.main_source(task, names) for task in routes.tasks]
        return [
            name for name in dict.fromkeys([first, *leads, *names]) if name in names
        ]

    def _refuse_joint_forward(self, combine: str | None) -> None:
        model = unwrapped(self._runner.model)
        needs = [f'loss_weight of source {name!r}' for name in self._weights]
        if isinstance(model, MultiTaskModel) and model.tells_sources_apart:
            needs.append(type_name(model))
        if needs:
            raise ConfigError(
                f'{needs[0]} needs each forward pass to have one source, but combine='
                f"{combine!r} gives it several. Use mix=dict(type='JointMix', "
                "combine='sum'), RatioMix or WeightedMix."
            )

    def train_step(self, batch: object, optim_wrapper: object) -> Any:
        """Call the model's ``train_step``, set up for the current source."""
        model, source = self._runner.model, current_source()
        if not (self._has_tasks or self._weights or self.norms.has_layers):
            return model.train_step(batch, optim_wrapper=optim_wrapper)
        with ExitStack() as stack:
            if source is not None and self.norms.has_layers:
                mix, cursor = self._plan.mix, self._plan.cursor
                self.norms.release(lambda name: mix.is_paused(name, cursor.iteration))
                stack.enter_context(self.norms.guarding(source, cursor.steps))
            # Around the backward pass too, which may recompute the forward pass.
            stack.enter_context(serving(model, source))
            if source in self._weights:
                stack.enter_context(self._weighting(source))
            return model.train_step(batch, optim_wrapper=optim_wrapper)

    @contextmanager
    def _weighting(self, source: str) -> Iterator[None]:
        """Scale what is differentiated, so that the logged losses stay as they are."""
        weighted = partial(self._backward, source)
        with ExitStack() as stack:
            for wrapper in optimizers_of(self._runner.optim_wrapper).values():
                stack.enter_context(intercepting(wrapper, 'backward', weighted))
            yield
        if source in self._unused:
            raise ConfigError(
                f'loss_weight of source {source!r} has no effect, since train_step '
                "calls neither the optimizer wrapper's update_params nor its backward. "
                'Let it, or weight the loss in the model.'
            )

    def _backward(
        self, source: str, backward: Callable[..., None], loss: Tensor, **kwargs: object
    ) -> None:
        self._unused.discard(source)
        backward(loss * self._weights[source], **kwargs)
