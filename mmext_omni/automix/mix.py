"""``AutoMix``: one step an iteration, from the sources that help a target."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.runner import Runner

from ..mixing.base import MIXES, Memory, Mix, RunShape, SourceShape, sum_of_passes
from ..mixing.even import draw_evenly
from ..planning.order import Draw
from ..sources.source import IndexedSource, Source
from ..utils.errors import (
    ConfigError,
    check_choice,
    check_count,
    check_keys,
    error_context,
    is_number,
)
from ..utils.settings import Settings, without_directives
from .draws import probe_draws
from .evidence import FIRST_ROUNDS, Evidence, ProbeResult
from .prober import Prober

#: After the first rounds, the default number of probes for each iteration.
_PROBES_PER_ITERATION = 0.24
#: The found schedule has about this many stages at most.
_MOST_STRETCHES = 50


@MIXES.register_module()
class AutoMix(Mix):
    """Finds the weights that help one source, while it trains.

    Args:
        target: The source to do well on. By default main.
        fixed: Weights that are not searched for, by name, beside the target's 1.
        interval: Iterations between two rounds of probes. By default, enough for them
            to add a quarter to the forward and backward passes.
    """

    shares_are_known = False
    needs_gradients = True

    def __init__(
        self,
        target: str | None = None,
        fixed: Mapping[str, float] | None = None,
        interval: int | None = None,
    ) -> None:
        if not isinstance(fixed, (Mapping, type(None))):
            raise ConfigError(f'fixed is {fixed!r}. Give dict(SOURCE=WEIGHT).')
        self.fixed = without_directives(fixed or {})
        for name, weight in self.fixed.items():
            if not is_number(weight) or weight < 0:
                raise ConfigError(
                    f'fixed is {weight!r} for source {name!r}. Give a finite number, 0 '
                    'or more.'
                )
        self._target = target
        self._interval = None if interval is None else check_count('interval', interval)

    def epoch_length(self, sources: Sequence[SourceShape]) -> int | None:
        return sum_of_passes(sources)

    def bind(self, run: RunShape) -> None:
        super().bind(run)
        self._names = names = run.names
        self.target = names[0] if self._target is None else self._target
        self.target_source = self.target
        check_choice('target', self.target, names)
        if len(names) == 1:
            raise ConfigError('there is nothing to mix. Add to train_cfg.sources.')
        if self.target in self.fixed:
            raise ConfigError(
                f'fixed names the target, {self.target!r}, whose weight is always 1. '
                "Give the others' beside that."
            )
        with error_context('fixed'):
            check_keys('source', self.fixed, names)
        lengths = {source.name: source.pass_length or 1 for source in run.sources}
        self._searched = {
            name: lengths[name] / lengths[self.target]
            for name in names
            if name != self.target and name not in self.fixed
        }
        passes = len(names) + 1
        self.interval = self._interval or math.ceil(passes / _PROBES_PER_ITERATION)

    def loop_extension(self, runner: Runner) -> Prober:
        return Prober(runner, self)

    def extra_draws(
        self, sources: Mapping[str, Source], start: int
    ) -> Iterator[Sequence[Draw]]:
        """Yield a round of probes where one is due, with the target's two first."""
        done = self.rounds_before(start)
        draws = {}
        for name, source in sources.items():
            if isinstance(source, IndexedSource) and self.is_probed(name):
                per_round = 2 if name == self.target else 1
                draws[name] = probe_draws(source, skip=done * per_round)
        target = draws.pop(self.target)
        rounds = zip(target, target, *draws.values())
        return (next(rounds) if self.is_due(i) else () for i in itertools.count(start))

    def check_source(self, source: SourceShape) -> None:
        """Refuse a source that is a stream, unless it needs no probe."""
        name = source.name
        if source.is_stream and name not in self.fixed:
            other = ''
            if name != self.target:
                other = f', or set fixed={{{name!r}: WEIGHT}}'
            raise ConfigError(
                f'AutoMix cannot probe source {name!r}, a stream or a ready loader, '
                'without taking its batches from training. Give it as a dataloader '
                f'dict with a map-style dataset{other}.'
            )

    def is_probed(self, name: str) -> bool:
        """Return whether a source is probed.

        A source that is fixed at 0 is never read. Any other fixed source is probed, to
        show its agreement.
        """
        return self.fixed.get(name) != 0

    def is_due(self, iteration: int) -> bool:
        """Return whether a round of probes follows the step of ``iteration``."""
        return iteration < FIRST_ROUNDS or iteration % self.interval == 0

    def rounds_before(self, iteration: int) -> int:
        """Count the rounds of probes that were due before ``iteration``."""
        first = min(iteration, FIRST_ROUNDS)
        return first + (iteration - 1) // self.interval - (first - 1) // self.interval

    def choose(self, iteration: int, memory: Memory) -> tuple[Sequence[str], Memory]:
        memory = dict(memory or self._first_memory())
        if memory['chosen'] is None or iteration % self.run.accumulation == 0:
            drawn = draw_evenly(np.array(memory['shares']), memory['credit'])
            memory['chosen'], memory['credit'] = drawn
        memory['counts'] = counts = list(memory['counts'])
        counts[memory['chosen']] += 1
        return (self._names[memory['chosen']],), memory

    def learn(self, memory: Memory, result: ProbeResult) -> Memory:
        """Return ``memory``, with the shares that follow from one more ``result``."""
        evidence = Evidence(**memory['evidence']).after(result, self.target)
        trail, counts = memory['trail'], memory['counts']
        if sum(counts) - sum(trail[-1]) >= self.run.max_iters / _MOST_STRETCHES:
            trail = [*trail, counts]
        shares = self._shares(evidence)
        return dict(memory, evidence=vars(evidence), shares=shares, trail=trail)

    def shares(self, memory: Memory) -> dict[str, float]:
        """Return each source's share of the coming steps."""
        return dict(zip(self._names, (memory or self._first_memory())['shares']))

    def agreements(self, memory: Memory) -> dict[str, float]:
        """Return each measured source's recent agreement with the target."""
        evidence = Evidence(**(memory or self._first_memory())['evidence'])
        return {name: evidence.agreement(name) for name in evidence.sums}

    def found(self, memory: Memory, iteration: int) -> list[tuple[float, Settings]]:
        """Return schedule points, by fraction, that replay the draws so far."""
        counts = np.unique([*memory['trail'], memory['counts']], axis=0)
        # The search may have begun on a resume, later than the run.
        length = self.run.max_iters - iteration + self.iterations_searched(memory)
        return [
            (float(before.sum() / length), dict(zip(self._names, drawn.tolist())))
            for before, drawn in zip(counts, np.diff(counts, axis=0))
        ]

    def iterations_searched(self, memory: Memory) -> int:
        """Count the iterations of the search, which may have begun on a resume."""
        return sum((memory or self._first_memory())['counts'])

    def count_steps(self, start: int, stop: int, memory: Memory = None) -> int:
        return stop - start

    def _first_memory(self) -> dict[str, Any]:
        zeros = [0] * len(self._names)
        evidence = Evidence()
        return dict(
            chosen=None,
            credit=None,
            shares=self._shares(evidence),
            evidence=vars(evidence),
            counts=zeros,  # of each source's steps
            trail=[zeros],  # those counts, now and then
        )

    def _shares(self, evidence: Evidence) -> list[float]:
        searched = evidence.weights(self.target, self._searched)
        weights = {self.target: 1, **self.fixed, **searched}
        return [weights[name] / sum(weights.values()) for name in self._names]
