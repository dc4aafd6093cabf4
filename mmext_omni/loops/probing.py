"""Measures the probes of an ``AutoMix``, and tells the user what it has found."""

from __future__ import annotations

from pathlib import Path

from mmengine.dist import broadcast_object_list, master_only
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from ..errors import ConfigError, add_note, log
from ..files import replacing
from ..hashing import hash_at
from ..loading.training import TrainingFeed
from ..mixing import AutoMix
from ..mixing.combine import Step
from ..mixing.evidence import Reading
from ..models.direction import Direction
from ..models.gradients import Rehearsal
from ..seeding import preserve_generators, seeded_apart
from .logs import TrainLogs

FOUND_FILE = 'found_mix.py'


class Prober:
    """Takes part in each iteration, between its step and its commit.

    Args:
        runner: The Runner.
        feed: That of its train loop.
        mix: That of the feed's plan.
        logs: Where shares and agreements are shown.
    """

    def __init__(
        self, runner: Runner, feed: TrainingFeed, mix: AutoMix, logs: TrainLogs
    ) -> None:
        if isinstance(runner.optim_wrapper, OptimWrapperDict):
            raise ConfigError(
                'AutoMix needs one optimizer, but there are '
                f"{len(runner.optim_wrapper)}. Use mix=dict(type='WeightedMix')."
            )
        if not feed.plan.sources[mix.target].loss_weight:
            raise ConfigError(
                f"AutoMix's target, {mix.target!r}, has loss_weight=0, so nothing can "
                'agree with it. Raise that, or name another target.'
            )
        self._runner, self._feed, self._mix, self._logs = runner, feed, mix, logs
        self._rehearsal = Rehearsal(runner.model)
        self._measured = set(mix.agreements(feed.plan.cursor.memory))
        self._warned_of: set[str] = set()
        self._stretches_written = 0
        if self._first_iteration == feed.plan.cursor.iteration > 0:
            log(
                f'AutoMix begins its search at iteration {self._first_iteration}, on '
                'the target alone: the checkpoint is of another mix or other sources.'
            )
        self._show()

    @property
    def _first_iteration(self) -> int:
        cursor = self._feed.plan.cursor
        return cursor.iteration - self._mix.iterations_searched(cursor.memory)

    def measure(self, key: int) -> Reading | None:
        """The round of the iteration in hand, if it has one, seeded by ``key``."""
        steps = self._feed.probes()
        if steps is None:
            return None
        with preserve_generators(devices=True):
            directions = (
                (step.sources[0], self._direction(step, hash_at(key, number)))
                for number, step in enumerate(steps)
            )
            (target, first), (_, second) = next(directions), next(directions)
            values = {target: [first.agreement(second)]}
            with_own_head = []
            for name, direction in directions:
                self._check_shares_parameters(name, direction, first)
                values[name] = [direction.agreement(one) for one in (first, second)]
                if direction.signs.keys() - first.signs.keys() - second.signs.keys():
                    with_own_head.append(name)
        known = {n: [v for v in both if v is not None] for n, both in values.items()}
        agreements = {name: sum(v) / len(v) for name, v in known.items() if v}
        self._warn_of_unmeasured([name for name in values if name not in agreements])
        self._measured.update(agreements)
        shared = [Reading(agreements, [n for n in with_own_head if n in agreements])]
        broadcast_object_list(shared)  # unlike processors may round a mean differently
        return shared[0]

    def apply(self, reading: Reading) -> None:
        """Set the weights of the coming iterations. Call it after the commit."""
        cursor = self._feed.plan.cursor
        cursor.memory = self._mix.learn(cursor.memory, reading)
        self._feed.replan()
        self._show()
        if len(cursor.memory['trail']) != self._stretches_written:
            self._stretches_written = len(cursor.memory['trail'])
            self._write()

    def finish(self) -> None:
        """Say what was found."""
        if (memory := self._feed.plan.cursor.memory) is None:
            return
        self._write()
        names, counts = self._feed.plan.sources, memory['counts']
        parts = (f'{n}: {count / sum(counts):.1%}' for n, count in zip(names, counts))
        since = f' since iteration {first}' if (first := self._first_iteration) else ''
        self._runner.logger.info(
            f'AutoMix gave {", ".join(parts)} of the steps{since}. '
            f'{Path(self._runner.work_dir, FOUND_FILE)} replays that.'
        )

    def _direction(self, step: Step, bits: int) -> Direction:
        plan = self._feed.plan
        try:
            with seeded_apart(bits):
                plan.combination.train(
                    step, self._rehearsal, self._runner.optim_wrapper
                )
        except Exception as error:
            add_note(error, 'That batch was a probe of AutoMix.')
            raise
        gradients = self._rehearsal.take_gradients()
        if not plan.sources[step.sources[0]].loss_weight:  # any other keeps the signs
            gradients = {parameter: one * 0 for parameter, one in gradients.items()}
        return Direction(gradients)

    def _check_shares_parameters(
        self, name: str, direction: Direction, reference: Direction
    ) -> None:
        is_apart = direction.signs.keys().isdisjoint(reference.signs)
        if is_apart and name not in {*self._mix.fixed, *self._measured}:
            raise ConfigError(
                f'AutoMix cannot weigh source {name!r}: it trains no parameter that '
                f'the target, {self._mix.target!r}, trains. Let them share a module '
                f'that is not frozen, or give the mix fixed={{{name!r}: WEIGHT}}.'
            )

    def _warn_of_unmeasured(self, names: list[str]) -> None:
        for name in names:
            if name not in {*self._mix.fixed, *self._warned_of}:
                self._warned_of.add(name)
                log(
                    f'AutoMix leaves out the probe of source {name!r} at iteration '
                    f"{self._runner.iter}: its gradient, or the target's, is zero or "
                    'not finite. Later ones are left out without a warning.'
                )

    def _show(self) -> None:
        memory = self._feed.plan.cursor.memory
        self._logs.show_each('share', self._mix.shares(memory))
        self._logs.show_each('agreement', self._mix.agreements(memory))

    @master_only
    def _write(self) -> None:
        cursor = self._feed.plan.cursor
        points = self._mix.found(cursor.memory, cursor.iteration)
        lines = [
            f'# The steps that AutoMix gave, from iteration {self._first_iteration}'
            f' to {cursor.iteration} of {self._runner.max_iters}.',
            'found_mix = dict(',
            "    _delete_=True, type='WeightedMix', order='even',",
            "    schedule=dict(by='fraction', mode='stage', points=[",
            *(f'        {point!r},' for point in points),
            '    ]),',
            ')\n',
        ]
        with replacing(Path(self._runner.work_dir, FOUND_FILE)) as draft:
            draft.write_text('\n'.join(lines), encoding='utf-8')
