"""Steps fresh schedulers through the part of a run that is over."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from mmengine.hooks import ParamSchedulerHook
from mmengine.runner import Runner

from ..compat.loops import set_progress, validation_is_due
from ..compat.optim import monitored_keys, schedulers_of
from ..toolboxes.registry import is_listed
from ..utils.errors import ConfigError
from ..utils.settings import Settings


def replay_schedule(
    runner: Runner, records: list[Settings], is_validated: bool
) -> None:
    """Step the Runner's schedulers from iteration 0 to the current iteration.

    Args:
        runner: A Runner with an Omni train loop.
        records: The evaluation history, for schedulers that watch a metric.
        is_validated: Whether a validation that is due now has taken place.
    """
    loop = runner.train_loop
    end_epoch, end_iter = runner.epoch, runner.iter
    hooks = [hook for hook in runner.hooks if isinstance(hook, ParamSchedulerHook)]
    monitors = monitored_keys(schedulers_of(runner))
    records = [record for record in records if set(monitors) <= set(record['metrics'])]
    results = ReplayedMetrics(records or None, monitors, loop.by_epoch)
    unrecorded = []

    def validate() -> None:
        is_past = loop.iter < end_iter or is_validated
        if monitors and is_past and loop.validates and validation_is_due(loop):
            if (metrics := results.recorded(loop.epoch, loop.iter)) is None:
                unrecorded.append(loop.iter)
                return
            for hook in hooks:
                hook.after_val_epoch(runner, metrics)

    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Detected call of `scheduler.step')
        for iteration in range(end_iter):
            epoch_length = len(loop.dataloader) if loop.by_epoch else end_iter
            epoch, batch_idx = divmod(iteration, epoch_length)
            set_progress(loop, epoch, iteration)
            for hook in hooks:
                hook.after_train_iter(runner, batch_idx)
            set_progress(loop, epoch, iteration + 1)
            if not loop.by_epoch:
                validate()
            elif batch_idx + 1 == epoch_length and epoch < end_epoch:
                for hook in hooks:
                    hook.after_train_epoch(runner)
                set_progress(loop, epoch + 1, iteration + 1)
                validate()
    set_progress(loop, end_epoch, end_iter)
    if unrecorded:
        runner.logger.warning(
            f'The checkpoint has no {monitors} for {len(unrecorded)} of the '
            'validations that the config would have made so far. The schedule leaves '
            'those out.'
        )


def replay_rate_formulas(runner: Runner) -> None:
    """Take each hook that sets the rates by a formula through the run so far.

    Call it after ``before_train``, in which such a hook reads the base rates.
    """
    loop, now = runner.train_loop, (runner.epoch, runner.iter)
    length = len(loop.dataloader) if loop.by_epoch else runner.max_iters
    for hook in filter(partial(is_listed, 'rate_formula_hooks'), runner.hooks):
        for iteration in range(now[1]):
            epoch, batch_idx = divmod(iteration, length)
            set_progress(loop, epoch, iteration)
            hook.before_train_iter(runner, batch_idx)
            if batch_idx + 1 == length and epoch < now[0]:
                set_progress(loop, epoch, iteration + 1)
                hook.after_train_epoch(runner)
        set_progress(loop, *now)


class ReplayedMetrics:
    """Supplies recorded results to the validations of a replayed schedule.

    Args:
        metrics: A number or a dict for each validation in turn; or the records of
            ``eval_history``, matched by their epoch or iteration; or ``None``.
        monitors: The keys that plateau schedulers and hooks watch.
        by_epoch: Whether the run counts epochs.
    """

    def __init__(
        self,
        metrics: Sequence[Any] | None,
        monitors: Sequence[str],
        by_epoch: bool,
    ) -> None:
        self._watched = ' and '.join(map(repr, monitors))
        self._given = metrics is not None
        self._clock: str | None = None
        self._rows: dict[int, Mapping[str, Any]] = {}
        self._asked = 0
        first_iteration: dict[int, int] = {}
        for number, row in enumerate(metrics or (), 1):
            if not isinstance(row, Mapping):
                row = dict.fromkeys(monitors, row)
            elif isinstance(row.get('metrics'), Mapping):
                self._clock = 'epoch' if by_epoch and 'epoch' in row else 'iter'
                number = row[self._clock]
                iteration = row.get('iter', 0)
                row = row['metrics']
                # A hook's results from inside the next epoch have this epoch's number.
                if iteration > first_iteration.get(number, iteration):
                    continue
                if all(monitor in row for monitor in monitors):
                    first_iteration[number] = iteration
            if all(monitor in row for monitor in monitors):
                # The history file writes NaN as null.
                self._rows[number] = {
                    key: float('nan') if value is None else value
                    for key, value in row.items()
                }
        self._end = max(self._rows, default=0)
        if self._given and not self._rows:
            raise ConfigError(
                f'the given metrics have no value of {self._watched}, '
                'which the run monitors. Give those of a run that reports it.'
            )

    def recorded(self, epoch: int, iteration: int) -> dict[str, Any] | None:
        """Return the next validation's results, or ``None`` if none are recorded."""
        self._asked += 1
        clocks = {None: self._asked, 'epoch': epoch, 'iter': iteration}
        self._number = clocks[self._clock]
        return dict(self._rows[self._number]) if self._number in self._rows else None
