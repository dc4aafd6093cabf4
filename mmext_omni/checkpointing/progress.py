"""Reads how far a resumed run has come, from an Omni or a stock loop's checkpoint."""

from __future__ import annotations

from typing import Any

from mmengine.runner import Runner

from ..compat.loops import set_progress
from ..utils.errors import CheckpointError
from ..utils.settings import Settings


def stock_progress(runner: Runner) -> dict[str, Any]:
    """Return a resumed stock loop's progress, under the keys of an Omni loop's."""
    info = runner.message_hub.get_info
    max_iters = info('max_iters', runner.max_iters)
    max_epochs = info('max_epochs', 1)
    # The stock iteration loop says that it has one epoch.
    has_epochs = max_epochs > 1 or runner.epoch > 0
    return dict(
        epoch=runner.epoch,
        iter=runner.iter,
        epoch_length=max_iters // max_epochs if has_epochs else None,
        max_iters=max_iters,
        schedulers=None,
        validated_at=runner.iter if info('loop_stage') == 'val' else 0,
    )


def resume_progress(runner: Runner, state: Settings, epoch_length: int | None) -> None:
    """Set the train loop's epoch and iteration from a checkpoint's ``state``.

    ``epoch_length`` is the loop's current one, or ``None`` if it has no epochs.
    """
    epoch, iteration, saved_length = (
        state['epoch'],
        state['iter'],
        state['epoch_length'],
    )
    if epoch_length is None:
        epoch = 0
    elif saved_length is None:
        epoch = iteration // epoch_length
    elif saved_length != epoch_length:
        raise CheckpointError(
            f'cannot resume: an epoch had {saved_length} iterations, and now has '
            f'{epoch_length}. Set epoch_length={saved_length} in train_cfg to keep it.'
        )
    set_progress(runner.train_loop, epoch, iteration)
