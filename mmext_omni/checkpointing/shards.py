"""A sharded checkpoint: a folder that stands where the file would.

``rest.pth`` in it is the checkpoint without its sharded tensors. It lists those, and
names the subfolder in which ``torch.distributed.checkpoint`` has them.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import describe
from ..files import flush

REST, LIST_KEY, VERSION = 'rest.pth', 'shards', 1
#: The keys that lead to a tensor in a checkpoint.
Place = tuple[Any, ...]


def key_of(place: Place) -> str:
    """The name under which a tensor is stored."""
    return '/'.join(map(str, place))


def put(checkpoint: Any, place: Place, value: object) -> None:
    """Set what stands at ``place``."""
    reduce(getitem, place[:-1], checkpoint)[place[-1]] = value


def sharded_in(data: object, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    """Each sharded tensor in nested dicts."""
    from torch.distributed.tensor import DTensor

    if isinstance(data, DTensor):
        yield place, data
    elif isinstance(data, Mapping):
        for key, item in data.items():
            yield from sharded_in(item, (*place, key))


@dataclass
class ShardedCheckpoint:
    """One rank's part of it.

    Args:
        tensors: The sharded ones.
        scalars: The places of those that have no dimension outside FSDP.
        rest: On rank 0, all else.
    """

    tensors: dict[Place, Tensor]
    scalars: Collection[Place]
    rest: dict[str, Any] | None

    def write(self, draft: Path, group: dist.ProcessGroup) -> None:
        """Fill the folder ``draft``. A collective of ``group``."""
        import torch.distributed.checkpoint as dcp

        name = [f'shards_{uuid.uuid4().hex[:8]}']
        if self.rest is not None:
            draft.mkdir(parents=True)
        dist.broadcast_object_list(name, group=group)
        named = {key_of(place): tensor for place, tensor in self.tensors.items()}
        try:
            # Copying ahead would use the current GPU, in a new thread the first.
            writer = dcp.FileSystemWriter(draft / name[0], per_thread_copy_ahead=0)
            metadata = dcp.save(named, storage_writer=writer, process_group=group)
        except dcp.CheckpointException as error:  # not an `Exception`
            rank, (cause, _) = next(iter(error.failures.items()))
            raise OSError(f'on rank {rank}, {describe(cause)}') from error
        if self.rest is not None:
            _check_whole(draft / name[0], metadata.storage_data.values())
            places = [(place, place in self.scalars) for place in self.tensors]
            listed = dict(version=VERSION, folder=name[0], tensors=places)
            with (draft / REST).open('wb') as file:
                torch.save({**self.rest, LIST_KEY: listed}, file)
            for path in (draft / REST, draft / name[0]):
                flush(path)


def _check_whole(folder: Path, pieces: Iterable[Any]) -> None:
    """Raise an ``OSError`` unless ``folder`` has all that the ranks say they wrote."""
    sizes: dict[str, int] = {}
    for piece in pieces:
        name = piece.relative_path
        sizes[name] = max(sizes.get(name, 0), piece.offset + piece.length)
    for name, size in sizes.items():
        with (folder / name).open('rb') as file:  # `stat` may answer from NFS's cache
            if (found := file.seek(0, os.SEEK_END)) < size:
                raise OSError(f'the shard {name} has {found} of its {size} bytes')
