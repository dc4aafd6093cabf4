"""Seeds Python's, NumPy's and torch's global generators."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from mmengine.device import get_device


def seed_host(seed: int) -> None:
    """Seed the CPU's generators from 64 random seed."""
    random.seed(seed)
    # Both are the same twister on 32 seed: one seed would give them one stream.
    np.random.seed(seed & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed >> 32)


def seed_everything(seed: int) -> None:
    """Seed the accelerator's generators too."""
    if get_device() != 'cpu':
        # Not `torch.manual_seed`, which walks every backend at twenty times the cost.
        backend = getattr(torch, get_device(), torch)
        getattr(backend, 'manual_seed_all', backend.manual_seed)(seed)
    seed_host(seed)


@contextmanager
def preserve_generators(devices: bool = False) -> Iterator[None]:
    """Leave the CPU's generators, and optionally this GPU's, as they were."""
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
    """Draw from generators seeded by ``seed`` inside, and leave the global ones."""
    with preserve_generators(devices=True):
        seed_host(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        yield
