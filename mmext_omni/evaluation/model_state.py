"""Readies a model for evaluation, and puts it back as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mmengine.dist import broadcast, get_world_size
from mmengine.runner import autocast
from torch import nn

from ..sharded import Sharded


@contextmanager
def precision(model: nn.Module, fp16: bool) -> Iterator[None]:
    """Autocast inside, if it is asked for or the model needs it."""
    own = model.precision() if isinstance(model, Sharded) else nullcontext()
    with autocast(enabled=fp16), own:
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Be in eval mode inside. Afterwards each module, frozen or not, is as before."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # for modules that do more in `train` than set a flag
        for module, training in modes:
            module.training = training


@contextmanager
def first_ranks_statistics(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Use rank 0's BatchNorm statistics inside: they are what a checkpoint holds."""
    modules = model.modules() if enabled and get_world_size() > 1 else ()
    norms = [module for module in modules if hasattr(module, 'running_mean')]
    buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
    own = [buffer.clone() for buffer in buffers]
    try:
        for buffer in buffers:
            broadcast(buffer)
        yield
    finally:
        for buffer, values in zip(buffers, own):
            buffer.copy_(values)
