"""The loader of a train loop, which hooks may change and checkpoints save."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mmengine.device import get_device

from ..compat.dataloader import worker_options
from ..distributed.collectives import on_any_rank
from ..mixing.combine import Step
from ..planning.cursor import Position
from ..planning.plan import Plan
from ..planning.plan_state import PlanState
from ..sources.pipeline_sync import PipelineSync
from ..sources.sizes import measure
from ..sources.source import IndexedSource, Source
from ..sources.train_spec import TrainSpec
from ..utils.errors import error_context, log
from ..utils.settings import Settings
from .plan_loader import PlanLoader
from .stream import Stream


class TrainLoader(PlanLoader):
    """A ``PlanLoader`` that takes changes from hooks, and saves its state.

    A change waits until the current iteration is committed, so the plan is never half
    moved.

    Args:
        plan: What to load.
        spec: The train loop's settings.
        pipeline_sync: Passes a change of main's pipeline on to other sources.

    Attributes:
        state: Saves and restores the plan's cursor.
    """

    def __init__(
        self, plan: Plan, spec: TrainSpec, pipeline_sync: PipelineSync
    ) -> None:
        device = get_device() if spec.device_prefetch else None
        super().__init__(plan, spec.source_key, device)
        self.state = PlanState(plan, spec)
        self._pipeline_sync = pipeline_sync
        self._new_main: Source | None = None
        #: By their class names, the hooks that have replaced main, and in which stage.
        self.replaced_by: dict[str, str] = {}
        self._new_shares: list[float] | None = None
        #: How many steps of the iteration at the cursor have been trained on.
        self.steps_in_iteration = 0
        self._must_restart = False
        self._has_presharded = any(map(_is_presharded, plan.sources.values()))

    @property
    def main(self) -> Source:
        """The main source of the next iteration."""
        return self._new_main or self.plan.main

    @property
    def next_iteration(self) -> int:
        """The first iteration that a change made now can affect."""
        return self.plan.cursor.iteration + (self.current_iteration is not None)

    @property
    def steps_trained(self) -> int:
        """The steps trained on so far, those of an unfinished iteration included."""
        return self.plan.cursor.steps + self.steps_in_iteration

    def set_shares(self, shares: list[float]) -> None:
        """Draw by ``shares`` from the next iteration on."""
        self._new_shares = shares
        if self.current_iteration is None:
            self._apply_shares()

    def restart_workers(self) -> None:
        """Load the next iteration in new processes."""
        self._must_restart = True

    def replace_main(self, source: Source) -> None:
        """Use ``source`` as main from the next iteration, on a new pass."""
        self.plan.check_fits(source)
        old = self.plan.main
        source = replace(
            source, loss_weight=old.loss_weight, max_bad_samples=old.max_bad_samples
        )
        if isinstance(source, IndexedSource) and isinstance(old, IndexedSource):
            source = replace(source, fills_short_batches=old.fills_short_batches)
        self._new_main = source

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Take hooks' changes for those that they had made before the checkpoint.

        So a source that they replace or resize keeps its place in its pass.
        """
        plan = self.plan
        sources, positions = (
            dict(plan.sources),
            plan.cursor.positions | self.state.stored,
        )
        yield
        self.apply_changes()
        for name, source in plan.sources.items():
            is_new = source is not sources[name] and isinstance(source, IndexedSource)
            if is_new and positions[name].batches < (source.pass_length or 0):
                plan.cursor.positions[name] = positions[name]

    def begin(self, horizon: int) -> Iterator[Step]:
        self.apply_changes()
        return super().begin(horizon)

    def apply_changes(self) -> None:
        """Take over what hooks have done to main's loader and to the datasets."""
        if self._new_main is not None:
            self._swap_main(self._new_main)
        self._pipeline_sync.follow(self.plan.main)
        if self._must_restart:
            self._restart()
        if self.pool is None or self._has_presharded:
            self._follow_sizes()

    def commit(self) -> set[str]:
        names = super().commit()
        self.steps_in_iteration = 0
        if self._new_shares is not None:
            self._apply_shares()
        return names

    def state_dict(self) -> dict[str, Any]:
        """Return the state that all ranks have in common."""
        state = self.state.state_dict()
        return dict(
            state, begun=self.steps_in_iteration, replaced_by=dict(self.replaced_by)
        )

    def load_state_dict(self, state: Settings) -> None:
        self.state.load_state_dict(state)
        self.steps_in_iteration = state['begun']
        self.replaced_by = dict(state.get('replaced_by', {}))
        if (
            self.steps_in_iteration and self.state.changes
        ):  # its steps may be others now
            self.state.changes.append('the iteration that was begun starts again')
            self.plan.cursor.steps = self.steps_trained
            self.steps_in_iteration = 0

    def assume_stock_loop(self, iteration: int) -> None:
        """Move to where ``iteration`` iterations of a stock loop have left main."""
        self.state.assume_stock_loop(iteration)
        name = self.plan.main.name
        self.seek_stream(name, self.plan.cursor.positions[name], None)

    def seek_stream(self, name: str, position: Position, state: object) -> None:
        """Seek the source if it is a stream, and move its cursor to match."""
        if name in self.streams:
            self.plan.cursor.positions[name] = self.streams[name].seek(position, state)

    def _apply_shares(self) -> None:
        shares, self._new_shares = self._new_shares, None
        if shares is not None:
            self.plan.set_shares(shares)
            self.replan()

    def _swap_main(self, source: Source) -> None:
        self._new_main = None
        self.close_pool()
        if source.name in self.streams:
            self.streams.pop(source.name).close()
        if isinstance(source, IndexedSource):
            self.options = worker_options(source.loader)
        else:
            self.streams[source.name] = Stream(source)
        self._has_presharded |= _is_presharded(source)
        self.plan.begin_new_pass(source)

    def _restart(self) -> None:
        self._must_restart = False
        self.close_pool()
        for name, stream in self.streams.items():
            source = self.plan.sources[name]
            if getattr(source.loader, 'num_workers', 0):
                stream.close()
                self.streams[name] = Stream(source)
                self.plan.begin_new_pass(source)

    def _follow_sizes(self) -> None:
        """Start a new pass of each dataset whose length new workers find changed."""
        pooled = [s for s in self.plan.sources.values() if isinstance(s, IndexedSource)]
        resized = [self.pool is None and len(s.dataset) != s.local_rows for s in pooled]
        if self._has_presharded:  # one rank's part may change without the others'
            resized = on_any_rank(resized)
        for old in itertools.compress(pooled, resized):
            self.close_pool()
            with error_context(f'source {old.name!r}'):
                new = measure(old.with_seed(old.seed))
            self.plan.begin_new_pass(new)
            change = f'Source {old.name!r} went from {old.rows} to {new.rows} rows'
            log(f'{change}, and starts a new pass.', logging.INFO)


def _is_presharded(source: Source) -> bool:
    return (
        isinstance(source, IndexedSource) and source.presharded and source.ranks[1] > 1
    )
