"""Writes the training history, and reports a loss that is not finite."""

from __future__ import annotations

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mmengine.runner import Runner
from torch import Tensor

from ..checkpointing.divergence import CAUSE, first_trained_weights, has_nan_parameter
from ..compat.optim import accumulation
from ..compat.runner import shared_seed
from ..distributed.store import FirstOnAnyRank
from ..extension import RunnerHook
from ..loading.marks import files_of, mark_of
from ..loading.train_loader import TrainLoader
from ..mixing.combine import LogVars, Step, StepLogs
from ..sources.source import IndexedSource
from ..state.train_history import (
    JOINT,
    Header,
    Losses,
    Stretch,
    as_line,
    history_file,
    replay_command,
)
from ..utils.errors import log, quote_some
from ..utils.tensors import as_scalar

#: A run has about so many stretches, but none is longer than the second.
_STRETCHES = 200
_LONGEST_STRETCH = 100
#: In fp16 a run may survive many such losses. After these, one in so many is logged.
_MOST_REPORTS = 20
_MOST_FILES = 64


@dataclass
class _Tally:
    """One source's losses in a stretch. Infinity stands for any that is not finite."""

    total: float = 0
    count: int = 0
    highest: float = -math.inf
    highest_at: int = 0

    def add(self, loss: float, iteration: int) -> None:
        if loss != math.inf:
            self.total += loss
            self.count += 1
        if loss > self.highest:
            self.highest, self.highest_at = loss, iteration

    def losses(self) -> Losses:
        mean = self.total / self.count if self.count else None
        highest = None if self.highest == math.inf else self.highest
        return Losses(mean, highest, self.highest_at)


class _Trained(NamedTuple):
    """A step, the names of its losses, and the sum of some weights after it."""

    step: Step
    iteration: int
    names: list[str]
    weights: Tensor

    def left_nan(self) -> bool:
        return bool(self.weights.isnan())


class TrainHistoryHook(RunnerHook):
    """Keeps the history of a job. The train loop calls it around each iteration."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._stretch: Stretch | None = None
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._is_started = False

    def start(self, loader: TrainLoader, cleanup: ExitStack) -> None:
        """Open this rank's file, until ``cleanup`` ends. A collective."""
        runner, plan = self.runner, loader.plan
        self._loader, self._plan = loader, plan
        self._places = {name: place for place, name in enumerate(plan.sources)}
        self._length = min(runner.max_iters // _STRETCHES, _LONGEST_STRETCH) or 1
        self._keeps_draws, self._is_started = runner.rank == 0, True
        self._first_fault, self._faults = FirstOnAnyRank('not_finite'), 0
        self._weights = first_trained_weights(runner.model)
        self._last_step: _Trained | None = None
        indexed = {
            n: s for n, s in plan.sources.items() if isinstance(s, IndexedSource)
        }
        header = Header(
            start=runner.iter,
            seed=shared_seed(runner),
            ranks=runner.world_size,
            config=runner.cfg.filename,
            folder=os.getcwd(),
            combine=plan.mix.combine,
            pass_lengths={
                name: source.pass_length if name in indexed else None
                for name, source in plan.sources.items()
            },
            presharded=[name for name, one in indexed.items() if one.presharded],
        )
        path = history_file(Path(runner.log_dir), runner.rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = cleanup.enter_context(path.open('w', 1, 'utf-8'))
        self._file.write(as_line(header))
        cleanup.callback(self._write)  # also after an error, which may need a replay
        cleanup.callback(setattr, self, '_is_started', False)

    def begin(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Note the draws of the iteration that the loader has begun, and pass it on."""
        cursor, iteration = self._plan.cursor, self._loader.current_iteration
        self._iteration = number = cursor.iteration + 1
        if (stretch := self._stretch) is None:
            stretch = self._stretch = Stretch(number, number - 1, self.runner.epoch)
            self._unmarked = set(self._places)
        if not self._keeps_draws or iteration is None:
            return steps
        names = [draw.source for draws in iteration.steps for draw in draws]
        following, draws = {}, []
        for name in names:
            if name not in following:
                passes, batches, _ = cursor.positions[name]
                length = self._plan.sources[name].pass_length or 0
                following[name] = passes * length + batches
            draws.append((self._places[name], following[name]))
            following[name] += 1
        stretch.draws.append(draws)
        if self._unmarked.isdisjoint(names):
            return steps
        self._unmarked.difference_update(names)
        return _marking(steps, stretch.marks.setdefault(number, []))

    def note(self, step: Step, logs: StepLogs) -> None:
        """Note the losses of a step that has just been trained on."""
        losses = [
            (place, name, loss)
            for place, (name, values) in enumerate(
                logs.by_source or [(JOINT, logs.plain)]
            )
            if (loss := _loss_in(values)) is not None
        ]
        for place, name, loss in losses:
            if math.isfinite(loss):
                self._tallies[name].add(loss, self._iteration)
            elif not self._is_first_fault():
                continue
            elif (last := self._last_step) and last.left_nan():
                self._report(last.step, last.iteration, self._gradient_fault())
                for earlier in last.names:
                    self._tallies[earlier].add(math.inf, last.iteration)
            else:
                is_part = logs.by_source and len(step.sources) > 1
                part = step.part(place) if is_part else step
                self._report(part, self._iteration, f'The loss is {loss}')
                self._tallies[name].add(math.inf, self._iteration)
        if self._weights is not None:
            names = [name for _, name, _ in losses]
            without_batches = Step(step.sources, step.rows, ())
            total = (
                self._weights.sum()
            )  # read only after a NaN, since a GPU would stall
            self._last_step = _Trained(without_batches, self._iteration, names, total)

    def end(self) -> None:
        """Note that the iteration is committed. The schedulers have yet to step."""
        if (stretch := self._stretch) is not None:
            stretch.last = self._iteration
            if self._keeps_draws:
                self._rates = self.runner.optim_wrapper.get_lr()
            if stretch.last % self._length == 0:
                self._write()

    def after_train_epoch(self, runner: Runner) -> None:
        self._write()

    def before_save_checkpoint(self, runner: Runner, checkpoint: object) -> None:
        if self._is_started:
            done = self._plan.cursor.iteration
            self._write()
            self._file.write(
                as_line(Stretch(done + 1, done, runner.epoch, is_saved=True))
            )

    def _write(self) -> None:
        stretch, self._stretch = self._stretch, None
        tallies, self._tallies = self._tallies, defaultdict(_Tally)
        if stretch is None:
            return
        stretch.losses = {name: tally.losses() for name, tally in tallies.items()}
        if self._keeps_draws and stretch.last >= stretch.first:
            positions = self._plan.cursor.positions
            stretch.rates = {key: float(rates[0]) for key, rates in self._rates.items()}
            stretch.samples = {
                name: positions[name].samples
                for name, source in self._plan.sources.items()
                if len(positions) > 1
                and (source.global_batch or positions[name].samples)
            }
        self._file.write(as_line(stretch))

    def _is_first_fault(self) -> bool:
        """Return ``False`` if an earlier step, on any rank, has spoilt the weights."""
        if not has_nan_parameter(self.runner.model):  # so a loss scaler has skipped it
            return True
        return self._first_fault.claim(self._loader.steps_trained)

    def _gradient_fault(self) -> str:
        """Say that an update, with finite losses, has made the weights NaN."""
        is_alone = (
            self.runner.world_size == accumulation(self.runner.optim_wrapper) == 1
        )
        others = ', or one that was summed with it,'
        return (
            f'The loss was finite, but the gradient{"" if is_alone else others} was not'
        )

    def _report(self, step: Step, iteration: int, fault: str) -> None:
        self._faults += 1
        if self._faults > _MOST_REPORTS and self._faults % _MOST_REPORTS:
            return
        runner, sources = self.runner, self._plan.sources
        rows: Sequence[tuple[object, object]] = [
            (sources[name].dataset, row)
            for name, of_source in zip(step.sources, step.rows)
            for row in of_source or ()
        ]
        files = files_of(step.batches, rows)
        listed = f' Its files: {quote_some(files, _MOST_FILES)}.' if files else ''
        count = f' That makes {self._faults:,}.' if self._faults > 1 else ''
        command = replay_command(Path(runner.log_dir), runner.cfg.filename, iteration)
        message = (
            f'{fault} at iteration {iteration} on rank {runner.rank}, '
            f'on a batch of {step.describe()}.{listed}{count} To see it: {command}'
        )
        log(message, logging.ERROR)  # which any rank may log
        runner.message_hub.update_info(CAUSE, message, resumed=False)


def _marking(steps: Iterator[Step], marks: list[tuple[int, int]]) -> Iterator[Step]:
    for step in steps:
        marks.append(mark_of(step))
        yield step


def _loss_in(values: LogVars | None) -> float | None:
    """Return a step's loss, or else the sum of what mmengine takes for its losses."""
    if not values:
        return None
    if 'loss' in values:
        return as_scalar(values['loss'])
    parts = [as_scalar(value) for key, value in values.items() if 'loss' in key]
    return sum(part for part in parts if part is not None) if parts else None
