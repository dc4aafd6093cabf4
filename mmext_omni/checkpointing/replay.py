"""Steps fresh schedulers through the part of a run that is over."""

from __future__ import annotations

import warnings

from mmengine.hooks import ParamSchedulerHook
from mmengine.runner import Runner

from ..compat.loops import set_progress, validation_is_due
from ..compat.optim import schedulers_of
from ..evaluation.pretend import PretendMetrics
from ..settings import Settings


def replay_schedule(
    runner: Runner, records: list[Settings], is_validated: bool
) -> None:
    """Bring them from iteration 0 to the run's.

    Args:
        runner: With an Omni train loop.
        records: The evaluation history, for schedulers that watch a metric.
        is_validated: Whether a validation that is due now has taken place.
    """
    loop, end = runner.train_loop, (runner.epoch, runner.iter)
    hooks = [hook for hook in runner.hooks if isinstance(hook, ParamSchedulerHook)]
    watched = (getattr(one, 'monitor', None) for one in schedulers_of(runner))
    monitors = list(dict.fromkeys(filter(None, watched)))
    records = [one for one in records if set(monitors) <= set(one['metrics'])]
    results = PretendMetrics(records or None, monitors, loop.by_epoch)
    unknown = []

    def validate() -> None:
        is_past = loop.iter < end[1] or is_validated
        if monitors and is_past and loop.validates and validation_is_due(loop):
            if (metrics := results.recorded(loop.epoch, loop.iter)) is None:
                unknown.append(loop.iter)
                return
            for hook in hooks:
                hook.after_val_epoch(runner, metrics)

    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Detected call of `scheduler.step')
        for iteration in range(end[1]):
            epoch, place = divmod(
                iteration, len(loop.dataloader) if loop.by_epoch else end[1]
            )
            set_progress(loop, epoch, iteration)
            for hook in hooks:
                hook.after_train_iter(runner, place)
            set_progress(loop, epoch, iteration + 1)
            if not loop.by_epoch:
                validate()
            elif place + 1 == len(loop.dataloader) and epoch < end[0]:
                for hook in hooks:
                    hook.after_train_epoch(runner)
                set_progress(loop, epoch + 1, iteration + 1)
                validate()
    set_progress(loop, *end)
    if unknown:
        runner.logger.warning(
            f'The checkpoint has no {monitors} for {len(unknown)} of the validations '
            'that the config would have made so far. The schedule leaves those out.'
        )
