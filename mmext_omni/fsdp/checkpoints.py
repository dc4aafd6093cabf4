"""Writes the sharded checkpoint folder that ``state/shards.py`` describes and reads."""

from __future__ import annotations

import copy
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import is_main_process
from mmengine.runner import Runner
from torch import Tensor

from ..compat.runner import checkpoint_of
from ..extension import CheckpointWriter, Write
from ..state.shards import (
    FOLDER_VERSION,
    MANIFEST_FILE,
    SHARDS_KEY,
    Place,
    put,
    shard_key,
)
from ..utils.errors import describe_error
from ..utils.files import flush
from ..utils.patching import overriding


class ShardWriter(CheckpointWriter):
    """Lets each rank write its share of a checkpoint. Building it is a collective.

    Args:
        runner: The Runner.
        copies: Whether training goes on before a snapshot is written.
    """

    needs_all_ranks = True

    def __init__(self, runner: Runner, copies: bool) -> None:
        self._runner, self._copies = runner, copies
        # A group of its own, since it is used beside training's collectives.
        self._group: Any = dist.new_group(backend='gloo')

    def snapshot(self, **options: Any) -> Write:
        with overriding(self._runner.model, is_being_saved=True):
            checkpoint = checkpoint_of(self._runner, **options)
        part = self._own_part(checkpoint, options.get('save_optimizer', True))
        return lambda path: part.write(Path(path), self._group)

    def _own_part(self, rest: Any, with_optimizer: bool) -> ShardedCheckpoint:
        """Take this rank's shards. On rank 0, ``rest`` is the Runner's checkpoint."""
        model, wrapper = self._runner.model, self._runner.optim_wrapper
        weights = model.module.state_dict(keep_vars=True)
        whole = rest
        if not is_main_process():
            optimizer = wrapper.state_dict() if with_optimizer else {}
            whole = dict(state_dict=weights, optimizer=optimizer)
        tensors = {place: tensor.detach() for place, tensor in sharded_in(whole)}
        groups = wrapper.optimizer.param_groups
        ordered = (parameter for group in groups for parameter in group['params'])
        owners: dict[Place, Any] = {('state_dict', k): v for k, v in weights.items()}
        owners.update({('optimizer', 'state', n): p for n, p in enumerate(ordered)})
        scalars = [p for p in tensors if owners.get(p[:3]) in model.scalars]
        if rest:
            for place in tensors:
                put(rest, place, None)
        if self._copies:
            tensors = {p: tensor.to('cpu', copy=True) for p, tensor in tensors.items()}
            rest = copy.deepcopy(rest)
        return ShardedCheckpoint(tensors, scalars, rest)


def sharded_in(data: object, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    """Yield each sharded tensor in nested dicts, with its place."""
    from torch.distributed.tensor import DTensor

    if isinstance(data, DTensor):
        yield place, data
    elif isinstance(data, Mapping):
        for key, item in data.items():
            yield from sharded_in(item, (*place, key))


@dataclass
class ShardedCheckpoint:
    """One rank's part of a sharded checkpoint.

    Args:
        tensors: The sharded tensors, by their place in the checkpoint.
        scalars: The places of the tensors that have no dimension outside FSDP.
        rest: On rank 0, everything else that the checkpoint holds.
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
        named = {shard_key(place): tensor for place, tensor in self.tensors.items()}
        try:
            # Copying ahead would use the current GPU, which in a new thread is GPU 0.
            writer = dcp.FileSystemWriter(draft / name[0], per_thread_copy_ahead=0)
            dcp.save(named, storage_writer=writer, process_group=group)
        except dcp.CheckpointException as error:  # not an `Exception`
            rank, (cause, _) = next(iter(error.failures.items()))
            raise OSError(f'on rank {rank}, {describe_error(cause)}') from error
        if self.rest is not None:
            # In torch 2.9, what `save` returns does not say where the pieces are.
            metadata = dcp.FileSystemReader(draft / name[0]).read_metadata()
            _check_whole(draft / name[0], metadata.storage_data.values())
            places = [(place, place in self.scalars) for place in self.tensors]
            listed = dict(version=FOLDER_VERSION, folder=name[0], tensors=places)
            with (draft / MANIFEST_FILE).open('wb') as file:
                torch.save({**self.rest, SHARDS_KEY: listed}, file)
            for path in (draft / MANIFEST_FILE, draft / name[0]):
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
