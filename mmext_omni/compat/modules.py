"""Finds a model under its wrapper and its norm layers, and copies tensors in bulk."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.model import is_model_wrapper
from torch import nn

#: Keeps a function out of compiled graphs. Unlike ``torch.compiler.disable``, it does
#: not import the compiler until the function is called.
not_compiled: Any = torch._disable_dynamo
#: The buffers in which a norm layer keeps its running statistics.
STATISTICS = ('running_mean', 'running_var', 'num_batches_tracked')


def uncompiled(method: Any) -> Any:
    """Return a method as it was before ``torch.compile``, if it was compiled."""
    return getattr(method, '_torchdynamo_orig_callable', method)


def is_batch_norm(module: nn.Module) -> bool:
    """Return whether ``module`` is any kind of torch's BatchNorm, SyncBN included."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def has_statistics(module: nn.Module) -> bool:
    """Return whether ``module`` itself keeps running statistics."""
    return all(module._buffers.get(name) is not None for name in STATISTICS)


def norm_layers(model: nn.Module) -> dict[str, Any]:
    """Return the layers that keep running statistics, by their paths."""
    return {path: one for path, one in model.named_modules() if has_statistics(one)}


def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Clone ``tensors``, with a few kernels for all of them."""
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def copy_all(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Copy each of ``values`` into its target, with a few kernels for all of them."""
    if targets:
        torch._foreach_copy_(targets, values)


def unwrapped(model: nn.Module) -> Any:
    """Return the model under DDP, or under another of mmengine's wrappers."""
    return model.module if is_model_wrapper(model) else model
