"""Copies the next batch to the GPU while this one trains."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch
from mmengine.device import get_device
from torch import Tensor

from ..compat.dataloader import pin_tensor
from ..utils.tensors import map_large_tensors, map_tensors

#: A copy that has begun. Calling it gives the batch, ready for use.
Copy = Callable[[], Any]
_Walk = Callable[[object, Callable[[Tensor], Tensor]], Any]


class DevicePrefetcher:
    """Wraps any loader, so that its batches arrive on ``device``.

    On CUDA, the next batch is copied from pinned memory on a side stream. On the CPU,
    batches pass through untouched. ``len`` and all attributes are the loader's.

    Args:
        loader: Any iterable of batches.
        device: Defaults to the one that mmengine trains on.
    """

    def __init__(
        self, loader: Iterable[Any], device: str | torch.device | None = None
    ) -> None:
        vars(self).update(loader=loader, device=torch.device(device or get_device()))

    def __iter__(self) -> Iterator[Any]:
        return prefetch(iter(self.loader), self.device)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == 'loader' or name.startswith('__'):  # asked while being copied
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        # Hooks restart a loader's workers by assigning to it.
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.loader, name, value)


def prefetch(
    batches: Iterator[Any], device: str | torch.device | None, ahead: bool = True
) -> Iterator[Any]:
    """Return ``batches`` on ``device``; the same iterator if no copy is needed."""
    if (begin_copy := copier_to(device)) is None:
        return batches
    copies = map(begin_copy, batches)
    return _one_ahead(copies) if ahead else (ready() for ready in copies)


def copier_to(
    device: str | torch.device | None, only_large: bool = False
) -> Callable[[object], Copy] | None:
    """Return a function that begins a batch's copy to ``device``, if one is needed.

    Args:
        device: Where to copy to.
        only_large: Leave small tensors to the model's data preprocessor. It joins a
            batch's labels first, which costs far less than a copy of each.
    """
    target = torch.device(device or 'cpu')
    walk = map_large_tensors if only_large else map_tensors
    if target.type == 'cuda':
        return (
            partial(_copy_to_cuda, target, walk) if torch.cuda.is_available() else None
        )
    return None if target.type == 'cpu' else partial(_copy_at_once, target, walk)


def _one_ahead(copies: Iterator[Copy]) -> Iterator[Any]:
    """Yield each batch once the copy of the next one has begun."""
    in_flight = None
    for begun in copies:
        ready, in_flight = in_flight, begun
        if ready is not None:
            yield ready()
    if in_flight is not None:
        yield in_flight()


def _copy_at_once(device: torch.device, walk: _Walk, batch: object) -> Copy:
    moved = walk(batch, lambda tensor: tensor.to(device))
    return lambda: moved


def _copy_to_cuda(device: torch.device, walk: _Walk, batch: object) -> Copy:
    copies = []

    def to_device(tensor: Tensor) -> Tensor:
        if tensor.device.type != 'cpu':
            return tensor  # another stream may still be writing it
        if tensor.layout != torch.strided:
            return tensor  # it can be neither pinned nor recorded
        copies.append(pin_tensor(tensor).to(device, non_blocking=True))
        return copies[-1]

    side_stream = _side_stream(torch.cuda.current_stream(device).device)
    with torch.cuda.stream(side_stream):
        moved = walk(batch, to_device)
        copied = side_stream.record_event()

    def hand_over() -> Any:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(copied)
        for tensor in copies:
            # Else the allocator may reuse its memory while `stream` still reads it.
            tensor.record_stream(stream)
        return moved

    return hand_over


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream that copies batches to ``device``.

    It is always the same, since the allocator keeps memory apart for each stream.
    """
    return torch.cuda.Stream(device)
