"""Reads sharded checkpoints, each of which is a folder in place of a file.

The folder's ``rest.pth`` is the checkpoint without its sharded tensors. It lists those
tensors, and names the subfolder in which ``torch.distributed.checkpoint`` stores them.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import CheckpointLoader
from torch import Tensor

from ..compat.checkpoints import loader_of_paths
from ..compat.distributed import check_torch_version
from ..utils.errors import CheckpointError, describe_error

MANIFEST_FILE = 'rest.pth'
SHARDS_KEY = 'shards'
FOLDER_VERSION = 1
#: The keys that lead to a tensor in a checkpoint.
Place = tuple[Any, ...]
#: What ``torch.distributed.checkpoint`` pickles into its index, besides dtypes.
_INDEX_NAMES = {
    'torch': {'Size'},
    'torch.serialization': {'_get_layout'},
    'torch.distributed.checkpoint.filesystem': {'_StorageInfo'},
    'torch.distributed.checkpoint.metadata': {
        'ChunkStorageMetadata',
        'Metadata',
        'MetadataIndex',
        'StorageMeta',
        'TensorProperties',
        'TensorStorageMetadata',
        '_MEM_FORMAT_ENCODING',
    },
    'pathlib': {'PosixPath'},
    'pathlib._local': {'PosixPath'},
}
_skip_optimizer = False


def shard_key(place: Place) -> str:
    """Return the name under which the tensor at ``place`` is stored."""
    return '/'.join(map(str, place))


def put(checkpoint: Any, place: Place, value: object) -> None:
    """Set the item of ``checkpoint`` that the keys in ``place`` lead to."""
    reduce(getitem, place[:-1], checkpoint)[place[-1]] = value


@dataclass(frozen=True)
class Unread:
    """A placeholder in an optimizer's state for a tensor that is still on disk."""

    folder: Path
    key: str


@contextmanager
def leaving_optimizer_unread() -> Iterator[None]:
    """Load the optimizer's sharded tensors as ``Unread`` while the context is open.

    This is for a reader that needs only its rank's share of them, or none.
    """
    global _skip_optimizer
    previous, _skip_optimizer = _skip_optimizer, True
    try:
        yield
    finally:
        _skip_optimizer = previous


def read_checkpoint(path: str, logger: str = 'current') -> dict[str, Any]:
    """Load a checkpoint onto the CPU, without the optimizer's shards."""
    with leaving_optimizer_unread():
        return CheckpointLoader.load_checkpoint(path, map_location='cpu', logger=logger)


def register_folder_loader() -> None:
    """Let mmengine's loader of local paths open a sharded checkpoint's folder."""
    load_file = loader_of_paths()

    @functools.wraps(load_file)
    def load(filename: str, map_location: Any = None) -> Any:
        folder = Path(filename).expanduser() if filename else None
        if folder is None or not folder.is_dir():
            checkpoint = load_file(filename, map_location)
            if Path(filename).name == MANIFEST_FILE and _lists_shards(checkpoint):
                raise CheckpointError(f'{filename} is only a part. Name its folder.')
            return checkpoint
        file = folder / MANIFEST_FILE
        rest: Any = load_file(str(file), 'cpu') if file.is_file() else None
        if not _lists_shards(rest):
            raise CheckpointError(
                f'{filename} is a folder, but no sharded checkpoint: it lacks a '
                f'{MANIFEST_FILE} that lists its shards. Name a checkpoint.'
            )
        return _with_shards_loaded(rest, folder)

    CheckpointLoader.register_scheme('', load, force=True)


def _lists_shards(loaded: object) -> bool:
    return isinstance(loaded, Mapping) and SHARDS_KEY in loaded


def _with_shards_loaded(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    check_torch_can_read_shards(folder)
    manifest = checkpoint.pop(SHARDS_KEY)
    if manifest['version'] > FOLDER_VERSION:
        raise CheckpointError(f'{folder} is from a later mmext_omni. Upgrade it.')
    shards = folder / manifest['folder']
    tensors = {}
    stored = _read_index(shards).state_dict_metadata
    for place, is_scalar in manifest['tensors']:
        key = shard_key(place)
        if place[0] == 'optimizer' and _skip_optimizer:
            put(checkpoint, place, Unread(shards, key))
        elif key in stored:
            tensor = torch.empty(stored[key].size, dtype=stored[key].properties.dtype)
            put(checkpoint, place, tensor.view(()) if is_scalar else tensor)
            tensors[key] = tensor
        else:
            raise CheckpointError(f'{shards} lacks {key}. Use an earlier checkpoint.')
    read_into(tensors, shards)
    return checkpoint


def read_into(tensors: Mapping[str, Tensor], shards: Path) -> None:
    """Fill ``tensors``, or this rank's share of them. No other rank takes part."""
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: object, **kwargs: object) -> Any:
            return index

    index = _read_index(shards)
    try:
        load_alone(dict(tensors), Reader(shards))
    except dcp.CheckpointException as error:
        ((cause, _),) = error.failures.values()
        raise _damaged(shards, cause) from error


def _read_index(shards: Path) -> Any:
    try:
        with (shards / '.metadata').open('rb') as file:
            return _IndexUnpickler(file).load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise _damaged(shards, error) from error


def _damaged(shards: Path, error: BaseException) -> CheckpointError:
    reason = describe_error(error).splitlines()[0]
    return CheckpointError(
        f'{shards.parent} cannot be read ({reason}). If it was copied, copy all of it, '
        'with hidden files. Or use an earlier checkpoint.'
    )


class _IndexUnpickler(pickle.Unpickler):
    """Reads the shards' index, and allows only dtypes and ``_INDEX_NAMES`` in it.

    torch's own reader would run whatever the index names.
    """

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == 'torch' and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _INDEX_NAMES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(
            f'its index names {module}.{name}, and loading that could run any code'
        )


def check_torch_can_read_shards(folder: object) -> None:
    """Refuse a version of torch that cannot read the shards' index."""
    check_torch_version(
        (2, 6), f'the sharded checkpoint {folder}', 'omni-export it elsewhere'
    )


def load_alone(tensors: dict[str, torch.Tensor], reader: Any) -> None:
    """Load ``tensors`` as ``dcp.load`` does, but without the other ranks.

    ``dcp.load`` takes ``no_dist`` only from torch 2.7.
    """
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    _load_state_dict(tensors, reader, no_dist=True)
