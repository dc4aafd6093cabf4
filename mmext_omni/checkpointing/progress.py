"""Reads how far a resumed run has come, from the checkpoint of an Omni or a stock loop."""

from __future__ import annotations

from typing import Any

from mmengine.runner import Runner

from ..compat.loops import set_progress
from ..utils.errors import CheckpointError
from ..utils.settings import Settings


def stock_progress(runner: Runner) -> dict[str, Any]:
    """Under the keys of our own state, what the Runner has resumed of a stock loop."""
    info = runner.message_hub.get_info
    max_iters, max_epochs = info('max_iters', runner.max_iters), info('max_epochs', 1)
    # The stock iteration loop says that it has one epoch.
    has_epochs = max_epochs > 1 or runner.epoch
    return dict(
        epoch=runner.epoch,
        iter=runner.iter,
        epoch_length=max_iters // max_epochs if has_epochs else None,
        max_iters=max_iters,
        schedulers=None,
        validated_at=runner.iter if info('loop_stage') == 'val' else 0,
    )


def resume_progress(runner: Runner, state: Settings, epoch_length: int | None) -> None:
    """Set the counters of a loop with this ``epoch_length``, or with no epochs."""
    epoch, iteration, length = state['epoch'], state['iter'], state['epoch_length']
    if epoch_length is None:
        epoch = 0
    elif length is None:
        epoch = iteration // epoch_length
    elif length != epoch_length:
        raise CheckpointError(
            f'cannot resume: an epoch had {length} iterations, and now has '
            f'{epoch_length}. Set epoch_length={length} in train_cfg to keep it.'
        )
    set_progress(runner.train_loop, epoch, iteration)
