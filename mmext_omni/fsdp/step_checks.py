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
            for one in (one for one in parameters if one.requires_grad):
                hooks.enter_context(one.register_post_accumulate_grad_hook(used.add))
            backward(*args, **kwargs)
        users = torch.tensor([one in used for one in parameters], dtype=torch.int32)
        dist.all_reduce(users, group=self._group)
        if uneven := (users % dist.get_world_size()).nonzero().flatten().tolist():
            raise ConfigError(
                f'only some ranks have used {names[uneven[0]]} in this step, and '
                'OmniFSDP needs all to use the same. Let every batch reach it, if only '
                'with a factor of 0, or train with DDP.'
            )
