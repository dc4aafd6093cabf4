"""Sends the data of a batch's tensors and arrays between processes as one block."""

from __future__ import annotations

import errno
import io
import os
import tempfile
from multiprocessing.reduction import DupFd
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..compat.dataloader import pin_tensor
from .shared_memory import FOLDER, has_folder, warn_that_it_is_full

#: Below this many bytes, the queue's pipe is quicker than a file.
_MIN_FILE_BYTES = 2**17
#: A view whose memory is this many times what it shows is sent without its gaps.
_SPARSEST_VIEW = 64

#: A function that reads a value back from a ``BlockReader``, and its other arguments.
Reduction = tuple[Any, tuple[Any, ...]]


class BlockWriter:
    """Collects values in a worker. A ``BlockReader`` reads them in the same order."""

    def __init__(self) -> None:
        self._spans: list[memoryview] = []
        self._shared: list[Tensor] = []

    def tensor(self, tensor: Tensor) -> Reduction:
        """Add a dense CPU tensor."""
        if tensor.is_conj() or tensor.is_neg():  # flags, which the bytes do not hold
            tensor = tensor.resolve_conj().resolve_neg()
        size = tensor.nbytes
        is_large = size >= _MIN_FILE_BYTES
        if (
            is_large
            and tensor.is_shared()
            and size == tensor.untyped_storage().nbytes()
        ):
            self._shared.append(tensor)  # as from `default_collate`; it needs no copy
            return BlockReader.shared, (len(self._shared) - 1,)
        span = _span(tensor)
        if len(span) > size * _SPARSEST_VIEW:
            tensor = tensor.clone()
            span = _span(tensor)
        self._spans.append(span)
        # The strides are kept, since other kernels would round differently.
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        return BlockReader.tensor, (len(span), *layout)

    def array(self, array: np.ndarray) -> Reduction:
        """Add an array of numbers."""
        order: Any = 'F' if array.flags.fnc else 'C'
        self._spans.append(array.ravel(order).view(np.uint8).data)
        return BlockReader.array, (array.shape, array.dtype, order)

    def finish(self) -> Block:
        """Return a block of all the values that were added."""
        spans, shared, overflowed = self._spans, self._shared, False
        copied = sum(map(len, spans))
        size = copied + sum(tensor.nbytes for tensor in shared)
        if copied >= _MIN_FILE_BYTES and has_folder():
            try:
                return Block(_write_to_shared_memory(spans), shared, size)
            except OSError as error:
                overflowed = error.errno == errno.ENOSPC
                if not overflowed:
                    raise
        return Block(io.BytesIO(b''.join(spans)), shared, size, overflowed)


class Block:
    """A batch's bytes in transit: by value, or in a nameless file that cannot leak.

    Args:
        file: Holds the bytes.
        shared: Tensors that were in shared memory already, for torch to send.
        size: The total bytes of ``file`` and ``shared``.
        overflowed: Whether the bytes are sent by value for lack of shared memory.
    """

    def __init__(
        self, file: BinaryIO, shared: list[Tensor], size: int, overflowed: bool = False
    ) -> None:
        self.file, self.shared, self.size = file, shared, size
        self.overflowed = overflowed

    def __reduce__(self) -> Reduction:
        rest = self.shared, self.size, self.overflowed
        if isinstance(self.file, io.BytesIO):
            return Block, (self.file, *rest)
        return _receive, (DupFd(self.file.fileno()), *rest)

    def __del__(self) -> None:
        self.file.close()


class BlockReader:
    """Reads a block in the trainer, and gives each value memory of its own."""

    def __init__(self, block: Block, pinned: bool) -> None:
        self._file: Any = block.file
        self._shared, self._pinned = block.shared, pinned
        self._file.seek(0)
        if block.overflowed:
            warn_that_it_is_full()

    def tensor(
        self, size: int, shape: list[int], strides: list[int], dtype: torch.dtype
    ) -> Tensor:
        memory = torch.empty(size, dtype=torch.uint8, device='cpu')
        self._file.readinto(memory.numpy())
        storage = self._pin_if_asked(memory).untyped_storage()
        return torch.empty(0, dtype=dtype, device='cpu').set_(
            storage, 0, shape, strides
        )

    def array(self, shape: list[int], dtype: np.dtype, order: Any) -> np.ndarray:
        array = np.empty(shape, dtype, order)
        self._file.readinto(array.ravel(order).view(np.uint8))
        return array

    def shared(self, number: int) -> Tensor:
        return self._pin_if_asked(self._shared[number])

    def _pin_if_asked(self, tensor: Tensor) -> Tensor:
        return pin_tensor(tensor) if self._pinned else tensor


def _span(tensor: Tensor) -> memoryview:
    """Return the bytes from a tensor's first element to its last, without a copy."""
    count, width = tensor.numel(), tensor.element_size()
    if count and not tensor.is_contiguous():
        count = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride())
        )
    span = torch.empty(0, dtype=torch.uint8, device='cpu')
    start = int(tensor.storage_offset()) * width
    span.set_(tensor.untyped_storage(), start, (count * width,), (1,))
    return span.numpy().data


def _write_to_shared_memory(spans: list[memoryview]) -> BinaryIO:
    # Written, not mapped: it takes half the time, and lack of room is no bus error.
    with tempfile.TemporaryFile(dir=FOLDER) as file:
        file.writelines(spans)
        file.flush()
        return open(os.dup(file.fileno()), 'rb')


def _receive(descriptor: Any, *rest: Any) -> Block:
    return Block(open(descriptor.detach(), 'rb'), *rest)
