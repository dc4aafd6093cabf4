"""Keeps a stock epoch loop that resumes inside an epoch from repeating that epoch."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from mmengine.runner import Runner

from ..sources.source import row_sampler
from ..utils.patching import overriding

_KEY = 'omni_stock_epoch'


def note_epoch_start(runner: Runner) -> None:
    """Store what repeats an epoch's order in the message hub, and so in checkpoints."""
    loader = runner.train_dataloader
    if (runner.message_hub.get_info(_KEY) or {}).get('epoch') != runner.epoch:
        seed = getattr(
            row_sampler(getattr(loader, 'batch_sampler', None)), 'seed', None
        )
        start = dict(epoch=runner.epoch, iter=runner.iter, length=len(loader))
        runner.message_hub.update_info(
            _KEY, dict(start, seed=seed if isinstance(seed, int) else None)
        )


def skipping_trained_batches(runner: Runner) -> AbstractContextManager[None]:
    """Make the loop pass over the batches that its epoch had trained on, inside."""
    loop, start = runner.train_loop, runner.message_hub.get_info(_KEY) or {}
    if (start.get('epoch'), start.get('length')) != (loop.epoch, len(loop.dataloader)):
        return nullcontext()
    if start['seed'] is not None:  # the sampler was built before the seed was resumed
        row_sampler(loop.dataloader.batch_sampler).seed = start['seed']
    trained, run_iter = loop.iter - start['iter'], loop.run_iter

    def run_unless_trained(idx: int, data_batch: object) -> None:
        if loop.epoch > start['epoch'] or idx >= trained:
            run_iter(idx, data_batch)

    return overriding(loop, run_iter=run_unless_trained)
