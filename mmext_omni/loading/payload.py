"""Wraps a batch so that it goes from a worker, and is pinned, as a whole.

torch would send each tensor as a shared-memory file of its own, which costs the trainer
as much for a label as for an image. It also pins nothing inside a data sample.
"""

from __future__ import annotations

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..compat.dataloader import pin_as_torch_does, pin_tensor
from ..utils.tensors import map_tensors
from .block import BlockReader, BlockWriter
from .shared_memory import shm_fraction_of

#: Below this many bytes, an array is quicker in the pickle than in the block.
_MIN_ARRAY_BYTES = 2**12
#: A subclass of ``Tensor`` that changes one of these is left to pickle itself.
_CUSTOM_PICKLING = (
    '__reduce_ex__',
    '__getstate__',
    '__setstate__',
    '__slots__',
    '__torch_dispatch__',
)


class BatchPayload:
    """Holds a batch that is already in the trainer's process.

    Args:
        content: The batch, or the ``FetchResult`` that holds it.
        shm_fraction: The fraction of the spare shared memory that the batch takes, if
            it came from a worker.
    """

    def __init__(self, content: object, shm_fraction: float = 0) -> None:
        self._content, self.shm_fraction = content, shm_fraction

    def open(self) -> Any:
        """Return the content."""
        return self._content

    def pin_memory(self) -> BatchPayload:
        """Return a payload with every tensor pinned.

        torch calls this, in a thread if the loader has workers.
        """
        return BatchPayload(pin_as_torch_does(map_tensors(self._content, pin_tensor)))


class PackedBatch(BatchPayload):
    """Carries a batch from a worker to the trainer, with its tensors in one block."""

    def __init__(self, content: object) -> None:
        writer, pickled = BlockWriter(), io.BytesIO()
        _Packer(pickled, writer).dump(content)
        self._pickled, self._block = pickled.getvalue(), writer.finish()
        self.shm_fraction = shm_fraction_of(self._block.size, len(self._block.shared))

    def open(self, pinned: bool = False) -> Any:
        return _Unpacker(self._pickled, BlockReader(self._block, pinned)).load()

    def pin_memory(self) -> BatchPayload:
        return BatchPayload(
            pin_as_torch_does(self.open(pinned=True)), self.shm_fraction
        )


class _Packer(ForkingPickler):
    """Pickles as a worker's queue does, but puts tensors and arrays in the block."""

    def __init__(self, file: BinaryIO, writer: BlockWriter) -> None:
        super().__init__(file)
        self._writer = writer

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Tensor) and _is_dense(value):
            kind = type(value)
            if kind is Tensor:
                return self._writer.tensor(value)
            if not _has_custom_pickling(kind):
                return _as_subclass, (value.as_subclass(Tensor), kind, vars(value))
        elif type(value) is np.ndarray and _is_large_numeric(value):
            return self._writer.array(value)
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, reader: BlockReader) -> None:
        super().__init__(io.BytesIO(pickled))
        self._reader = reader

    def find_class(self, module: str, name: str) -> Any:
        owner, _, method = name.partition('.')
        if (module, owner) == (BlockReader.__module__, BlockReader.__name__):
            return getattr(self._reader, method)
        return super().find_class(module, name)


def _is_dense(tensor: Tensor) -> bool:
    """Return whether bytes, shape, strides and dtype describe a tensor fully."""
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special


def _is_large_numeric(array: np.ndarray) -> bool:
    dtype = array.dtype
    is_numeric = dtype.kind in 'biufc' and dtype.isnative
    return array.nbytes >= _MIN_ARRAY_BYTES and is_numeric


def _has_custom_pickling(kind: type) -> bool:
    subclasses = kind.__mro__[: kind.__mro__.index(Tensor)]
    return any(
        name in vars(subclass) for subclass in subclasses for name in _CUSTOM_PICKLING
    )


def _as_subclass(tensor: Tensor, kind: type[Tensor], state: dict[str, Any]) -> Tensor:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(state)
    return tensor
