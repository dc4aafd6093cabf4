"""Seeds and preserves Python's, NumPy's and torch's global generators."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from mmengine.device import get_device


def seed_host(seed: int) -> None:
    """Seed the CPU's generators from a ``seed`` of 64 random bits."""
    random.seed(seed)
    # Both are Mersenne Twisters seeded by 32 bits. Equal seeds would give one stream.
    np.random.seed(seed & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed >> 32)


def seed_everything(seed: int) -> None:
    """Seed the generators of the CPU and of the accelerators."""
    if get_device() != 'cpu':
        # Not `torch.manual_seed`, which walks every backend at twenty times the cost.
        backend = getattr(torch, get_device(), torch)
        getattr(backend, 'manual_seed_all', backend.manual_seed)(seed)
    seed_host(seed)


@contextmanager
def preserve_generators(devices: bool = False) -> Iterator[None]:
    """Restore the CPU's generators on exit, and this GPU's too with ``devices``."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    on_gpu = devices and torch.cuda.is_initialized()
    gpu_state = torch.cuda.get_rng_state() if on_gpu else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if gpu_state is not None:
            torch.cuda.set_rng_state(gpu_state)


@contextmanager
def fork_generators(seed: int) -> Iterator[None]:
    """Seed the global generators for the context, and restore them on exit."""
    with preserve_generators(devices=True):
        seed_host(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        yield
