"""The private corners of ``torch.distributed``."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.dist import get_world_size, is_distributed, utils
from mmengine.registry import MODEL_WRAPPERS
from mmengine.utils import digit_version
from torch.nn.parallel import DistributedDataParallel

from ..errors import ConfigError
from .patching import overriding

NO_SYNC_FORGETS_HEADS = digit_version(torch.__version__)[:2] < (2, 4)


def reducing_every_head(model: object) -> AbstractContextManager[None]:
    """Switch ``no_sync`` off inside, where it would let the ranks drift apart.

    Before torch 2.4, DDP never reduces a parameter that was used only under it.
    """
    if NO_SYNC_FORGETS_HEADS and getattr(model, 'find_unused_parameters', False):
        return overriding(model, 'no_sync', nullcontext)
    return nullcontext()


def mark_as_used(model: object, parameters: Sequence[torch.Tensor]) -> None:
    """Make DDP reduce ``parameters`` at its next synchronisation, even if idle then.

    It notes which ones a backward pass has reached, and offers no other way to say so.
    """
    if parameters and getattr(model, 'find_unused_parameters', False):
        torch.autograd.backward(parameters, list(map(torch.zeros_like, parameters)))


def expect_unused_parameters(cfg: Config) -> None:
    """Set ``find_unused_parameters``, where the Runner of ``cfg`` looks for it."""
    if (wrapper := cfg.get('model_wrapper_cfg')) is None:
        cfg.find_unused_parameters = True
        return
    kind = wrapper.get('type', 'MMDistributedDataParallel')
    kind = MODEL_WRAPPERS.get(kind) if isinstance(kind, str) else kind
    if wrapper.get('static_graph'):
        raise ConfigError(
            'static_graph=True cannot train several tasks, whose steps differ. Remove '
            'it from model_wrapper_cfg.'
        )
    if kind is not None and issubclass(kind, DistributedDataParallel):
        wrapper['find_unused_parameters'] = True


def default_store() -> Any:
    """The process group's key-value store, which ranks can use without waiting."""
    return dist.distributed_c10d._get_default_store()


@contextmanager
def acting_alone() -> Iterator[None]:
    """Inside, mmengine takes this rank for the only one, and so lets it write."""
    with overriding(utils, 'is_distributed', lambda: False):
        yield


@contextmanager
def pretend_ranks(world_size: int) -> Iterator[None]:
    """Be rank 0 of ``world_size`` inside, for samplers, which ask torch directly."""
    if world_size == get_world_size():
        yield
        return
    if is_distributed():
        raise ConfigError(
            f'cannot pretend to have {world_size} GPUs inside a real process group of '
            f'{get_world_size()}. Run the preview in a process of its own.'
        )
    from torch.testing._internal.distributed import fake_pg  # registers 'fake'

    excepthook = sys.excepthook  # which torch wraps, to prefix the rank
    dist.init_process_group(
        'fake', rank=0, world_size=world_size, store=fake_pg.FakeStore()
    )
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook
