"""Finds a model under its wrapper and its norm layers, and copies tensors in bulk."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.model import is_model_wrapper
from torch import nn

#: Keeps a function out of compiled graphs. Unlike ``torch.compiler.disable``, it does
#: not import the compiler until the function is called.
not_compiled: Any = torch._disable_dynamo


def norm_layers(model: nn.Module) -> dict[str, Any]:
    """Return the layers that keep running statistics, by their paths."""
    return {
        path: module
        for path, module in model.named_modules()
        if {'running_mean', 'num_batches_tracked'}
        <= {name for name, _ in module.named_buffers(recurse=False)}
    }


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
