"""Lets mmengine load its own checkpoints under the restricted ``torch.load``.

From torch 2.6 a file may name only allowed classes and functions, and mmengine's
files name more. This allows those few while mmengine loads, and nothing else.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.dist import barrier, is_main_process
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleParamScheduler
from mmengine.runner import checkpoint as stock
from mmengine.utils import digit_version

from ..utils.errors import CheckpointError, describe_error

Loader = Callable[..., Any]

# Pickle stores a method as `getattr(cls, name)`.
_ALLOWED_METHODS = {
    HistoryBuffer: ('min', 'max', 'mean', 'current'),
    OneCycleParamScheduler: ('_annealing_cos', '_annealing_linear'),
}
_DAMAGED_FILE_ERRORS = (
    EOFError,
    IndexError,
    OSError,
    RuntimeError,
    ValueError,
    struct.error,
)


def register_restricted_loaders() -> None:
    """Replace mmengine's loaders, unless they work as they are."""
    if not stock_loading_is_broken():
        return
    for prefix, loader in list(stock.CheckpointLoader._schemes.items()):
        if loader.__module__ == stock.__name__ and not hasattr(loader, '__wrapped__'):
            inner = load_from_http if loader is stock.load_from_http else loader
            stock.CheckpointLoader.register_scheme(
                prefix, _restricted(inner), force=True
            )


def call_before_each_load(action: Callable[[], None]) -> None:
    """Let every loader that mmengine has now call ``action`` before it reads."""

    def announcing(loader: Loader) -> Loader:
        @functools.wraps(loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            action()
            return loader(*args, **kwargs)

        return load

    for prefix, loader in list(stock.CheckpointLoader._schemes.items()):
        stock.CheckpointLoader.register_scheme(prefix, announcing(loader), force=True)


def loader_of_paths() -> Loader:
    """Return the function with which mmengine now loads a local path."""
    return stock.CheckpointLoader._schemes['']


def stock_loading_is_broken() -> bool:
    """Return whether mmengine calls a restricted ``torch.load`` with its defaults."""
    code = stock.load_from_local.__code__
    bare_call = 'load' in code.co_names and 'weights_only' not in repr(code.co_consts)
    return bare_call and digit_version(torch.__version__)[:2] >= (2, 6)


def load_from_http(filename: str, map_location: Any = None) -> Any:
    """Download once, and load restricted. mmengine's loader runs whatever it gets."""
    if not is_main_process():
        barrier()
    try:
        return torch.hub.load_state_dict_from_url(
            filename,
            map_location=map_location,
            progress=os.isatty(0),
            weights_only=None,  # type: ignore[arg-type]  # torch.load's own default
        )
    finally:
        if is_main_process():
            barrier()


def load_bytes(data: bytes, name: str, map_location: Any) -> Any:
    """Load what ``torch.save`` wrote, under the same restrictions as a checkpoint."""
    is_restricted = stock_loading_is_broken()
    weights_only: Any = None if is_restricted else False  # None is torch's own default

    def load(name: str, map_location: Any) -> Any:
        return torch.load(io.BytesIO(data), map_location, weights_only=weights_only)

    loader = _restricted(load) if is_restricted else load
    return loader(name, map_location)


def _restricted(loader: Loader) -> Loader:
    @functools.wraps(loader)
    def load(filename: str, map_location: Any = None) -> Any:
        if not filename:
            raise CheckpointError(
                "the checkpoint's path is empty. If it comes from the work dir's "
                'last_checkpoint, that file was cut short: name a checkpoint to resume.'
            )
        try:
            with _allowing(_mmengine_globals()):
                return loader(filename, map_location)
        except (FileNotFoundError, torch.cuda.OutOfMemoryError):
            raise
        except (pickle.UnpicklingError, *_DAMAGED_FILE_ERRORS) as error:
            raise CheckpointError(_explain(filename, error)) from error

    return load


def _explain(filename: str, error: BaseException) -> str:
    named = re.search(r'GLOBAL ([\w.]+)|(getattr\(.+\)) is not allowed', str(error))
    if named:
        name = named[1] or named[2]
        allowed = named[1] or 'getattr'
        return (
            f'{filename} names {name}, and loading that could run any code. If you '
            f'trust the file, call torch.serialization.add_safe_globals([{allowed}]) '
            'first, for example in a module listed in custom_imports.'
        )
    if isinstance(error, pickle.UnpicklingError):
        error = error.__context__ or error  # without torch's page of advice
    reason = describe_error(error).splitlines()[0]
    return (
        f'{filename} cannot be read ({reason}). If it was cut short, as by a kill or a '
        'full disk, use an earlier checkpoint.'
    )


@contextmanager
def _allowing(entries: list[Any]) -> Iterator[None]:
    # On leaving, torch would also remove those that the user had allowed before.
    present = torch.serialization.get_safe_globals()
    new = [entry for entry in entries if entry not in present]
    if getattr in present:
        new.remove((_known_method, 'builtins.getattr'))
    with torch.serialization.safe_globals(new):
        yield


def _mmengine_globals() -> list[Any]:
    array_functions = np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]
    return [
        HistoryBuffer,
        ConfigDict,
        OneCycleParamScheduler,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in '?bBhHiIlLqQefdFDSU'},
        # NumPy 2 renamed its core, and the model zoos' files are from NumPy 1.
        *(
            (function, f'numpy.{core}.multiarray.{function.__name__}')  # type: ignore[union-attr]
            for core in ('core', '_core')
            for function in array_functions
        ),
        # The real `getattr` would let a file reach anything.
        (_known_method, 'builtins.getattr'),
    ]


def _known_method(owner: Any, name: str) -> Any:
    if isinstance(owner, type) and name in _ALLOWED_METHODS.get(owner, ()):
        return getattr(owner, name)
    label = getattr(owner, '__name__', type(owner).__name__)
    raise pickle.UnpicklingError(f'getattr({label}, {name!r}) is not allowed')
