"""Keeps a stock epoch loop that resumes inside an epoch from repeating that epoch."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from mmengine.runner import Runner

from ..sources.source import row_sampler
from ..utils.patching import overriding

_KEY = 'omni_stock_epoch'


def note_epoch_start(runner: Runner) -> None:
    """Record where the epoch began, and its sampler's seed, in the message hub.

    Checkpoints then hold what a resume needs to repeat the epoch's order.
    """
    loader = runner.train_dataloader
    if (runner.message_hub.get_info(_KEY) or {}).get('epoch') != runner.epoch:
        sampler = row_sampler(getattr(loader, 'batch_sampler', None))
        seed = getattr(sampler, 'seed', None)
        start = dict(epoch=runner.epoch, iter=runner.iter, length=len(loader))
        runner.message_hub.update_info(
            _KEY, dict(start, seed=seed if isinstance(seed, int) else None)
        )


def skipping_trained_batches(runner: Runner) -> AbstractContextManager[None]:
    """Return a context in which the loop skips the batches trained on before."""
    loop = runner.train_loop
    start = runner.message_hub.get_info(_KEY) or {}
    if (start.get('epoch'), start.get('length')) != (loop.epoch, len(loop.dataloader)):
        return nullcontext()
    if start['seed'] is not None:  # the sampler was built before the seed was resumed
        row_sampler(loop.dataloader.batch_sampler).seed = start['seed']
    trained = loop.iter - start['iter']
    run_iter = loop.run_iter

    def run_unless_trained(idx: int, data_batch: object) -> None:
        if loop.epoch > start['epoch'] or idx >= trained:
            run_iter(idx, data_batch)

    return overriding(loop, run_iter=run_unless_trained)
