"""Stores the state of a user's hook or stream as bytes inside a checkpoint.

That way the state cannot make the whole file unreadable, and the Runner does not move
it to the GPU.
"""

from __future__ import annotations

import io
import logging
from typing import Any

import torch
from torch import Tensor

from ..compat.checkpoints import load_bytes
from ..utils.errors import CheckpointError, error_context, log


def serialize_state(state: object, owner: str) -> Tensor | None:
    """Return a snapshot of ``state`` as a tensor of bytes.

    Log an error at once if a resume could not load it.
    """
    if state is None:
        return None
    file = io.BytesIO()
    torch.save(state, file)
    serialized = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
    _load(serialized, owner, 'cpu')
    return serialized


def check_can_serialize(state: object, owner: str) -> None:
    """Refuse a state that cannot be pickled, or that a resume could not open."""
    with error_context(f'the state of {owner} would be lost in a resume'):
        file = io.BytesIO()
        torch.save(state, file)
        load_bytes(file.getvalue(), 'it', 'cpu')


def deserialize_state(serialized: Tensor | None, owner: str) -> Any:
    """Return the state that was serialized, or ``None`` if it cannot be loaded.

    A tensor that was on any GPU goes to this process's GPU.
    """
    return (
        None if serialized is None else _load(serialized, owner, _map_to_local_device)
    )


def _load(serialized: Tensor, owner: str, map_location: object) -> Any:
    try:
        data = serialized.cpu().numpy().tobytes()
        return load_bytes(data, f'the state of {owner}', map_location)
    except CheckpointError as error:
        log(f'A resume goes on without it, since {error}', logging.ERROR)
        return None


def _map_to_local_device(storage: Any, location: str) -> Any:
    is_for_gpu = location.startswith('cuda') and torch.cuda.is_available()
    return storage.cuda() if is_for_gpu else storage
