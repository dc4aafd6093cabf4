"""Recognises the stock train loops, and mirrors their counters and inline logic."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop

from ..utils.settings import type_name


def set_progress(loop: BaseLoop, epoch: int, iteration: int) -> None:
    """Set the read-only ``loop.epoch`` and ``loop.iter``."""
    loop._epoch, loop._iter = epoch, iteration


def validation_is_due(loop: BaseLoop) -> bool:
    """Return whether to validate after the epoch or iteration that has just ended.

    Both stock loops make this test inline.
    """
    loop._decide_current_val_interval()
    if isinstance(loop, EpochBasedTrainLoop):
        done, total = loop.epoch, loop.max_epochs
    else:
        done, total = loop.iter, loop.max_iters
    return done >= loop.val_begin and (done % loop.val_interval == 0 or done == total)


def draw_as_stock_loop(loop: BaseLoop) -> None:
    """Move torch's global generator as building the stock iteration loop does.

    It calls ``iter(loader)``, which draws a seed, before the weights are initialised.
    A drop-in must draw too, to start from the same weights. onedl-mmengine's loop
    makes its iterator later, and so draws nothing here.
    """
    if loop.dataloader_iterator._iterator is not None:
        torch.empty((), dtype=torch.int64).random_()


def loop_class(loop: object) -> type:
    """Return the class of a loop, or of its config; ``object`` if that is not known."""
    kind = loop.get('type') if isinstance(loop, Mapping) else type(loop)
    kind = LOOPS.get(kind) if isinstance(kind, str) else kind
    return kind if isinstance(kind, type) else object


def names_stock_loop(train_cfg: object) -> bool:
    """Return whether the Runner builds a stock train loop from ``train_cfg``."""
    return type_name(train_cfg) in ('None', 'EpochBasedTrainLoop', 'IterBasedTrainLoop')
