"""Measures the probes of an ``AutoMix``, and tells the user what it has found."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from mmengine.dist import broadcast_object_list, master_only
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from ..compat.log_buffers import set_gauge
from ..extension import LoopExtension
from ..labels.classes_hook import ClassesHook
from ..loading.train_loader import TrainLoader
from ..mixing.combine import Step
from ..toolboxes.common.renumbering import DROPPED
from ..utils.errors import ConfigError, add_note, log
from ..utils.files import replacing
from ..utils.hashing import hash_at
from ..utils.seeding import fork_generators, preserve_generators
from .evidence import ProbeResult
from .gradients import GradientProbe, GradientSigns, loss_factor

if TYPE_CHECKING:
    from .mix import AutoMix

FOUND_FILE = 'found_mix.py'


class Prober(LoopExtension):
    """Measures a round of probes after an iteration's step, and updates the weights."""

    def __init__(self, runner: Runner, mix: AutoMix) -> None:
        self._runner, self._mix = runner, mix

    def on_start(self, loader: TrainLoader) -> None:
        runner, mix = self._runner, self._mix
        if isinstance(runner.optim_wrapper, OptimWrapperDict):
            raise ConfigError(
                'AutoMix needs one optimizer, but there are '
                f"{len(runner.optim_wrapper)}. Use mix=dict(type='WeightedMix')."
            )
        if not loader.plan.sources[mix.target].loss_weight:
            raise ConfigError(
                f"AutoMix's target, {mix.target!r}, has loss_weight=0, so nothing can "
                'agree with it. Raise that, or name another target.'
            )
        self._loader = loader
        self._with_own_classes = _with_own_classes(runner, mix.target)
        factors = {
            name: loss_factor(source.loss_weight, mix.run.accumulation)
            for name, source in loader.plan.sources.items()
        }
        self._probe = GradientProbe(runner.model, factors)
        self._measured = set(mix.agreements(loader.plan.cursor.memory))
        self._warned_of: set[str] = set()
        self._stretches_written = 0
        if (
            self._first_iteration > 0
            and self._first_iteration == loader.plan.cursor.iteration
        ):
            log(
                f'AutoMix begins its search at iteration {self._first_iteration}, on '
                'the target alone: the checkpoint is of another mix or other sources.'
            )
        self._log_shares()

    @property
    def _first_iteration(self) -> int:
        cursor = self._loader.plan.cursor
        return cursor.iteration - self._mix.iterations_searched(cursor.memory)

    @contextmanager
    def committing(self, seed: int) -> Iterator[None]:
        """Measure the probes before the commit, and learn from them after it.

        A checkpoint therefore has both the step and what was learned, or neither.
        """
        result = self._measure(seed)
        yield
        if result is not None:
            self._learn(result)

    def _measure(self, seed: int) -> ProbeResult | None:
        """Measure the current iteration's round of probes, if it has one."""
        steps = self._loader.extra_steps()
        if steps is None:
            return None
        with preserve_generators(devices=True):
            directions = (
                (step.sources[0], self._gradient_signs(step, hash_at(seed, number)))
                for number, step in enumerate(steps)
            )
            target, first = next(directions)
            _, second = next(directions)
            values = {target: [first.agreement(second)]}
            with_own_head = []
            for name, direction in directions:
                self._check_shares_parameters(name, direction, first)
                values[name] = [direction.agreement(first), direction.agreement(second)]
                own = direction.signs.keys() - first.signs.keys() - second.signs.keys()
                if own or name in self._with_own_classes:
                    with_own_head.append(name)
        known = {n: [v for v in both if v is not None] for n, both in values.items()}
        agreements = {name: sum(v) / len(v) for name, v in known.items() if v}
        self._warn_of_unmeasured([name for name in values if name not in agreements])
        self._measured.update(agreements)
        with_own_head = [name for name in with_own_head if name in agreements]
        shared = [ProbeResult(agreements, with_own_head)]
        broadcast_object_list(shared)  # CPUs may differ in how they round a mean
        return shared[0]

    def _learn(self, result: ProbeResult) -> None:
        """Set the weights of the coming iterations. Call it after the commit."""
        cursor = self._loader.plan.cursor
        cursor.memory = self._mix.learn(cursor.memory, result)
        self._loader.replan()
        self._log_shares()
        if len(cursor.memory['trail']) != self._stretches_written:
            self._stretches_written = len(cursor.memory['trail'])
            self._write_found_mix()

    def on_end(self) -> None:
        """Write and log the mix that was found."""
        if (memory := self._loader.plan.cursor.memory) is None:
            return
        self._write_found_mix()
        names, counts = self._loader.plan.sources, memory['counts']
        parts = (f'{n}: {count / sum(counts):.1%}' for n, count in zip(names, counts))
        first = self._first_iteration
        since = f' since iteration {first}' if first else ''
        self._runner.logger.info(
            f'AutoMix gave {", ".join(parts)} of the steps{since}. '
            f'{Path(self._runner.work_dir, FOUND_FILE)} replays that.'
        )

    def _gradient_signs(self, step: Step, seed: int) -> GradientSigns:
        plan = self._loader.plan
        try:
            with fork_generators(seed):
                plan.combination.train(step, self._probe, self._runner.optim_wrapper)
        except Exception as error:
            add_note(error, 'That batch was a probe of AutoMix.')
            raise
        return GradientSigns(self._probe.take_gradients())

    def _check_shares_parameters(
        self, name: str, direction: GradientSigns, reference: GradientSigns
    ) -> None:
        has_unwrapped_leaves = direction.signs.keys().isdisjoint(reference.signs)
        if has_unwrapped_leaves and name not in {*self._mix.fixed, *self._measured}:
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

    def _log_shares(self) -> None:
        memory = self._loader.plan.cursor.memory
        shown = dict(
            share=self._mix.shares(memory), agreement=self._mix.agreements(memory)
        )
        for key, values in shown.items():
            for name, value in values.items():
                set_gauge(self._runner.message_hub, f'train/{key}/{name}', value)

    @master_only
    def _write_found_mix(self) -> None:
        cursor = self._loader.plan.cursor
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


def _with_own_classes(runner: Runner, target: str) -> set[str]:
    """Return the sources that label a class which the target does not."""
    labelled = {
        name: {*class_map.label_of.values()} - {DROPPED, *class_map.coarse}
        for name, class_map in ClassesHook.of(runner).classes.source_maps.items()
    }
    return {name for name, own in labelled.items() if own - labelled.get(target, own)}
