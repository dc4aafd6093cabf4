"""Saves the gradients that an unfinished accumulation window has gathered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from mmengine.dist import get_world_size
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch import Tensor

from ..compat.distributed import mark_as_used
from ..compat.optim import (
    accumulation,
    backward_passes,
    has_unapplied_gradients,
    optimizers_of,
    set_backward_passes,
)
from ..distributed.collectives import on_any_rank
from ..distributed.store import OptionalBarrier
from ..utils.settings import Settings

#: Gradients by each parameter's index in its optimizer, as in the optimizer's state.
Gradients = dict[int, Tensor]


class AccumulatedGradients:
    """The part of a checkpoint that makes a resume inside a window exact.

    Inside a window each rank has gradients of its own, and storing them all would
    take a model's size for each rank. So a save averages them, as DDP does at the
    window's end, and the running job goes on from that average as a resumed one will.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._barrier = OptionalBarrier()
        #: Each optimizer's gradients during a save; ``None`` if a rank stayed away.
        self._collected: dict[str, Gradients] | None = {}
        #: The backward passes so far, when the ranks last had equal gradients.
        self._averaged_at: dict[str, int] = {}

    @property
    def _wrappers(self) -> dict[str, OptimWrapper]:
        return optimizers_of(self._runner.optim_wrapper)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Collect the gradients for ``state_dict`` in the context. A collective."""
        self._collected = self._collect()
        try:
            yield
        finally:
            self._collected = {}

    def _collect(self) -> dict[str, Gradients] | None:
        passes = {
            name: backward_passes(wrapper)
            for name, wrapper in self._wrappers.items()
            if has_unapplied_gradients(wrapper)
        }
        if passes and self._runner.world_size > 1:
            is_stuck_alone = get_world_size() == 1
            if is_stuck_alone or not self._barrier.all_came(str(passes)):
                self._runner.logger.error(
                    'This checkpoint is inside an accumulation window, and lacks its '
                    'gradients, since not every rank takes part in the save.'
                )
                return None
            for name in passes:
                if self._averaged_at.get(name) != passes[name]:
                    self._average(self._wrappers[name])
            self._averaged_at = passes
        return {name: self._gradients_of(self._wrappers[name]) for name in passes}

    def _average(self, wrapper: OptimWrapper) -> None:
        model = self._runner.model
        # DDP does not average these either.
        ignored_names = getattr(model, 'parameters_to_ignore', None) or ()
        ignored = {model.module.get_parameter(name) for name in ignored_names}
        parameters = [
            parameter
            for parameter in _parameters(wrapper)
            if not (_is_sharded(parameter) or parameter in ignored)
        ]
        is_used = on_any_rank([parameter.grad is not None for parameter in parameters])
        for parameter, used in zip(parameters, is_used):
            if used:
                if parameter.grad is None:
                    parameter.grad = parameter.detach().clone().zero_()
                dist.all_reduce(parameter.grad)
                parameter.grad.div_(get_world_size())

    def _gradients_of(self, wrapper: OptimWrapper) -> Gradients:
        gradients = {}
        for index, parameter in enumerate(_parameters(wrapper)):
            if (gradient := parameter.grad) is not None:
                whole = gradient.full_tensor() if _is_sharded(gradient) else gradient
                if self._runner.rank == 0:
                    gradients[index] = whole.detach().cpu()
        return gradients

    def state_dict(self) -> dict[str, Any]:
        return {
            name: dict(
                window=accumulation(wrapper),
                passes=backward_passes(wrapper),
                loss_scale=_loss_scale(wrapper),
                sizes=[parameter.numel() for parameter in _parameters(wrapper)],
                gradients=(self._collected or {}).get(name),
            )
            for name, wrapper in self._wrappers.items()
            if accumulation(wrapper) > 1
        }

    def load_state_dict(self, state: Settings | None) -> None:
        """Restore the gradients, or warn if the checkpoint has none that fit.

        Call it once the model is sharded, and the optimizer knows the steps so far.
        """
        is_unfinished = self._runner.iter < self._runner.max_iters
        for name, wrapper in self._wrappers.items():
            stored = (state or {}).get(name, {})
            sizes = [parameter.numel() for parameter in _parameters(wrapper)]
            window = accumulation(wrapper)
            fits = stored.get('window') == window and stored.get('sizes') == sizes
            # mmengine restores the count of a single optimizer only.
            if fits and isinstance(self._runner.optim_wrapper, OptimWrapperDict):
                set_backward_passes(wrapper, stored['passes'])
            if fits and stored['gradients'] is not None:
                self._restore_gradients(
                    wrapper, stored['gradients'], stored['loss_scale']
                )
                self._averaged_at[name] = backward_passes(wrapper)
            elif is_unfinished and (
                has_unapplied_gradients(wrapper) or stored.get('gradients')
            ):
                self._runner.logger.warning(
                    'The checkpoint has no gradients that fit this accumulation '
                    'window, so the first update is made from fewer steps.'
                )

    def _restore_gradients(
        self, wrapper: OptimWrapper, gradients: Gradients, loss_scale: float
    ) -> None:
        parameters = _parameters(wrapper)
        factor = _loss_scale(wrapper) / loss_scale
        trained = {
            parameters[index]: gradient
            for index, gradient in gradients.items()
            if parameters[index].requires_grad
        }
        mark_as_used(self._runner.model, list(trained))
        for parameter, gradient in trained.items():
            parameter.grad = _shaped_as(parameter, gradient * factor)


def _parameters(wrapper: OptimWrapper) -> list[Any]:
    return [
        parameter
        for group in wrapper.optimizer.param_groups
        for parameter in group['params']
    ]


def _loss_scale(wrapper: OptimWrapper) -> float:
    scaler = getattr(wrapper, 'loss_scaler', None)
    return 1.0 if scaler is None else scaler.get_scale()


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, 'device_mesh')


def _shaped_as(parameter: Any, gradient: Tensor) -> Tensor:
    """Give a whole gradient the device, the type and the sharding of its parameter."""
    gradient = gradient.to(parameter.device, parameter.dtype)
    if gradient.shape != parameter.shape:  # a scalar has a dimension under FSDP
        gradient = gradient.reshape(parameter.shape)
    if not _is_sharded(parameter):
        return gradient
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(gradient, parameter.device_mesh, parameter.placements)
