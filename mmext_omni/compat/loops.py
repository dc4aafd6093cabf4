"""The stock train loops' counters, and what they do inline."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop

from ..settings import type_name
from .patching import overriding


def set_progress(loop: BaseLoop, epoch: int, iteration: int) -> None:
    """Set the read-only ``loop.epoch`` and ``loop.iter``."""
    loop._epoch, loop._iter = epoch, iteration


def validation_is_due(loop: BaseLoop) -> bool:
    """The test that both stock loops make inline, after an epoch or an iteration."""
    loop._decide_current_val_interval()
    by_epoch = isinstance(loop, EpochBasedTrainLoop)
    done, total = (
        (loop.epoch, loop.max_epochs) if by_epoch else (loop.iter, loop.max_iters)
    )
    return done >= loop.val_begin and (done % loop.val_interval == 0 or done == total)


def draw_as_stock_loop(loop: BaseLoop) -> None:
    """Move torch's global generator as building the stock iteration loop does.

    It calls ``iter(loader)``, which draws a seed, before the weights are initialised.
    A drop-in must draw too, to start from the same weights. The fork's loop waits.
    """
    if loop.dataloader_iterator._iterator is not None:
        torch.empty((), dtype=torch.int64).random_()


def skipping_trained_batches(loop: BaseLoop) -> AbstractContextManager[None]:
    """Keep a stock epoch loop that was resumed inside an epoch from repeating it."""
    if not isinstance(loop, EpochBasedTrainLoop):
        return nullcontext()
    epoch, run_iter = loop.epoch, loop.run_iter
    trained = loop.iter - epoch * len(loop.dataloader)

    def run_unless_trained(idx: int, data_batch: object) -> None:
        if loop.epoch > epoch or idx >= trained:
            run_iter(idx, data_batch)

    return (
        overriding(loop, 'run_iter', run_unless_trained) if trained else nullcontext()
    )


def loop_class(loop: object) -> type:
    """Return the class of a loop, or of its config; ``object`` if that is not known."""
    kind = loop.get('type') if isinstance(loop, Mapping) else type(loop)
    kind = LOOPS.get(kind) if isinstance(kind, str) else kind
    return kind if isinstance(kind, type) else object


def names_stock_loop(train_cfg: object) -> bool:
    """Whether the Runner makes one of its own two loops of ``train_cfg``."""
    return type_name(train_cfg) in ('None', 'EpochBasedTrainLoop', 'IterBasedTrainLoop')
