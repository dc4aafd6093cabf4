"""Keeps a state of someone else's making as bytes, apart from the checkpoint's own.

So it cannot make the whole file unreadable, and the Runner does not move it to the GPU.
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
    """``state`` as it is now. Says at once if a resume could not open it."""
    if state is None:
        return None
    torch.save(state, file := io.BytesIO())
    sealed = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
    _open(sealed, owner, 'cpu')
    return sealed


def check_can_serialize(state: object, owner: str) -> None:
    """Refuse a state that cannot be pickled, or that a resume could not open."""
    with error_context(f'the state of {owner} would be lost in a resume'):
        torch.save(state, file := io.BytesIO())
        load_bytes(file.getvalue(), 'it', 'cpu')


def deserialize_state(sealed: Tensor | None, owner: str) -> Any:
    """The state, or ``None``. What was on any GPU is on this process's."""
    return None if sealed is None else _open(sealed, owner, _place)


def _open(sealed: Tensor, owner: str, map_location: object) -> Any:
    try:
        data = sealed.cpu().numpy().tobytes()
        return load_bytes(data, f'the state of {owner}', map_location)
    except CheckpointError as error:
        log(f'A resume goes on without it, since {error}', logging.ERROR)
        return None


def _place(storage: Any, location: str) -> Any:
    is_for_gpu = location.startswith('cuda') and torch.cuda.is_available()
    return storage.cuda() if is_for_gpu else storage
