"""Notices a model that writes to a gathered parameter, which FSDP then throws away."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...compat.fsdp import version_of
from ...context import current_source
from ...errors import ConfigError


class WriteWatch:
    """A write through ``.data`` shows only in the values, which take time to read. So
    those are compared in each source's first step, and versions in every step.

    Args:
        units: Those that have been sharded.
    """

    def __init__(self, units: Sequence[nn.Module]) -> None:
        self._marks: dict[Tensor, object] | None = None
        self._sources: set[str | None] = set()
        for unit in units:  # inside FSDP's own hooks
            unit.register_forward_pre_hook(self._note)
            unit.register_forward_hook(self._compare, prepend=True)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The forward pass of a training step."""
        self._marks = {}
        try:
            yield
        finally:
            self._marks = None
            self._sources.add(current_source())

    def _note(self, unit: nn.Module, *_: object) -> None:
        if self._marks is not None:
            self._marks.update({one: self._mark(one) for _, one in _gathered(unit)})

    def _compare(self, unit: nn.Module, *_: object) -> None:
        marks = self._marks or {}
        for name, parameter in _gathered(unit) if marks else ():
            if parameter in marks and marks[parameter] != self._mark(parameter):
                raise ConfigError(
                    f'the model writes to {name.removeprefix("module.")} in its '
                    'forward pass, and OmniFSDP would lose that. Do it in a hook, '
                    'between the steps, or train this model with DDP.'
                )

    def _mark(self, parameter: Tensor) -> object:
        if current_source() in self._sources:
            return version_of(parameter)
        total = parameter.detach().sum(dtype=torch.float64).nan_to_num()
        return version_of(parameter), total.item()


def _gathered(unit: nn.Module) -> Iterator[tuple[str, Tensor]]:
    from torch.distributed.tensor import DTensor

    return (one for one in unit.named_parameters() if not isinstance(one[1], DTensor))
