"""The private parts of FSDP2. Nothing of it is imported on a torch that lacks it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.utils import digit_version

from ..errors import ConfigError


def check_torch_can_shard(subject: str, way_out: str) -> None:
    """Refuse a torch from before FSDP2 was public."""
    if digit_version(torch.__version__)[:2] < (2, 6):
        raise ConfigError(
            f'{subject} needs torch 2.6 or later, and this is {torch.__version__}. '
            f'Upgrade it, or {way_out}.'
        )


@contextmanager
def suspended(units: Iterable[Any]) -> Iterator[None]:
    """Inside, ``units`` have whole parameters, and their forward is no collective.

    FSDP's hooks stand aside for a recomputation, which is what this poses as. With
    ``reshard_after_forward=False``, they would still note each rank's forward passes,
    and prefetch by those notes in the next backward pass.
    """
    states = {unit: unit._get_fsdp_state() for unit in units}
    for unit, state in states.items():
        unit.unshard()
        state._training_state = type(state._training_state).PRE_BACKWARD
    try:
        yield
    finally:
        for unit, state in states.items():
            state._training_state = type(state._training_state).IDLE
            unit.reshard()
