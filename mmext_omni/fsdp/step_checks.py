"""Notices two things that FSDP gets wrong in a step, without an error of its own.

It throws away a write to a gathered parameter. And it adds up the gradients of
different parameters, if the ranks do not all use the same ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..utils.context import current_source
from ..utils.errors import ConfigError
from .torch_internals import version_of


class WriteWatch:
    """Refuses a forward pass that writes to a gathered parameter.

    A write through ``.data`` shows only in the values, which take time to read. So
    values are compared in each source's first step, and versions in every step.

    Args:
        units: The modules that have been sharded.
    """

    def __init__(self, units: Sequence[nn.Module]) -> None:
        self._marks: dict[Tensor, object] | None = None
        self._sources: set[str | None] = set()
        for unit in units:  # inside FSDP's own hooks
            unit.register_forward_pre_hook(self._note)
            unit.register_forward_hook(self._compare, prepend=True)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the forward pass of a training step, in a ``with`` block."""
        self._marks = {}
        try:
            yield
        finally:
            self._marks = None
            self._sources.add(current_source())

    def _note(self, unit: nn.Module, *_: object) -> None:
        if self._marks is not None:
            for _name, parameter in _gathered(unit):
                self._marks[parameter] = self._mark(parameter)

    def _compare(self, unit: nn.Module, *_: object) -> None:
        marks = self._marks
        if not marks:
            return
        for name, parameter in _gathered(unit):
            if parameter in marks and marks[parameter] != self._mark(parameter):
                raise ConfigError(
                    f'the model writes to {name.removeprefix("module.")} in its '
                    'forward pass, and OmniFSDP would lose that. Do it in a hook, '
                    'between the steps, or train this model with DDP.'
                )

    def _mark(self, parameter: Tensor) -> object:
        """Return a value that changes when ``parameter`` is written to."""
        if current_source() in self._sources:
            return version_of(parameter)
        total = parameter.detach().sum(dtype=torch.float64).nan_to_num()
        return version_of(parameter), total.item()


def _gathered(unit: nn.Module) -> Iterator[tuple[str, Tensor]]:
    from torch.distributed.tensor import DTensor

    for name, parameter in unit.named_parameters():
        if not isinstance(parameter, DTensor):
            yield name, parameter


class UsageCheck:
    """Compares which parameters each rank's backward pass has reached."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._group = dist.new_group(backend='gloo')  # so that it never waits for a GPU

    def __call__(
        self, backward: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """Run ``backward``, and refuse ranks that differ. A collective."""
        names, parameters = list(self._parameters), self._parameters.values()
        # Not by `grad`, which may be from an earlier step of an accumulation window.
        used: set[torch.Tensor] = set()
        with ExitStack() as hooks:
            for parameter in parameters:
                if parameter.requires_grad:
                    handle = parameter.register_post_accumulate_grad_hook(used.add)
                    hooks.enter_context(handle)
            backward(*args, **kwargs)
        is_used = [parameter in used for parameter in parameters]
        users = torch.tensor(is_used, dtype=torch.int32)
        dist.all_reduce(users, group=self._group)
        if uneven := (users % dist.get_world_size()).nonzero().flatten().tolist():
            raise ConfigError(
                f'only some ranks have used {names[uneven[0]]} in this step, and '
                'OmniFSDP needs all to use the same. Let every batch reach it, if only '
                'with a factor of 0, or train with DDP.'
            )
