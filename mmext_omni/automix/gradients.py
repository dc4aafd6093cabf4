"""Takes a batch's gradient without affecting the run, and compares two gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import mul
from typing import Any

import torch
from mmengine.dist import all_reduce_params
from torch import Tensor, nn
from torch.func import functional_call

from ..compat.modules import uncompiled
from ..compat.optim import without_optimizer_step
from ..distributed.collectives import on_any_rank
from ..sources.routes import model_for, serving
from ..utils.context import current_source
from ..utils.patching import overriding


class GradientProbe:
    """Stands in for a model, and runs its ``train_step`` on copies of its tensors.

    It does not call ``autograd.grad`` on the real tensors, which ``with_cp=True``
    refuses.

    Args:
        model: The Runner's model.
        factors: The ``loss_factor`` of each source.
    """

    def __init__(self, model: nn.Module, factors: Mapping[Any, float]) -> None:
        self._model, self._factors = model, factors
        self._gradients: dict[Tensor, Tensor | None] = {}

    def train_step(self, batch: object, optim_wrapper: Any) -> None:
        """Take the gradient of a batch of the current source."""
        source = current_source()
        with serving(self._model, source):
            step = _TrainStep(model_for(self._model, source))
            parameters = dict(step.named_parameters())
            copies = {name: buffer.clone() for name, buffer in step.named_buffers()}
            for name, parameter in parameters.items():
                data = parameter.detach().clone()
                copies[name] = nn.Parameter(data, parameter.requires_grad)
            with (
                _keeping_attributes(step),
                without_optimizer_step(optim_wrapper),
                overriding(
                    optim_wrapper, scale_loss=partial(mul, self._factors[source])
                ),
            ):
                functional_call(step, copies, (batch, optim_wrapper))
        self._gradients = {
            parameter: copies[name].grad for name, parameter in parameters.items()
        }

    def take_gradients(self) -> dict[Tensor, Tensor]:
        """Return the gradients that any rank has, summed over ranks. A collective."""
        local, self._gradients = self._gradients, {}
        is_used = on_any_rank([gradient is not None for gradient in local.values()])
        gradients = {}
        for (parameter, gradient), used in zip(local.items(), is_used):
            if not used:
                continue
            if gradient is None:
                gradients[parameter] = torch.zeros_like(parameter)
            else:
                gradients[parameter] = gradient.to_dense()
        all_reduce_params(list(gradients.values()), bucket_size_mb=25)
        return gradients


def loss_factor(loss_weight: float, accumulation: int) -> float:
    """Return the factor of a probe's loss: a sixteenth of a training step's, or less.

    Under fp16, the loss scale keeps training's gradients just short of overflowing, and
    an unused source's may be larger. A power of 2 changes no sign.

    >>> loss_factor(1, 8), loss_factor(3, 1), loss_factor(0, 1)
    (0.0078125, 0.125, 0)
    """
    return loss_weight and 2 ** math.floor(math.log2(loss_weight / accumulation / 16))


class _TrainStep(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: object, wrapper: object) -> None:
        # On torch 2.1, a compiled graph would use the real parameters, not the copies.
        uncompiled(self.model.train_step)(batch, optim_wrapper=wrapper)


@contextmanager
def _keeping_attributes(model: nn.Module) -> Iterator[None]:
    """Undo what modules assign to themselves in a ``with`` block.

    That may be a counter, or a drawn input size. Their dicts are restored too, since
    ``functional_call`` leaves its copies in a module that stands twice in the tree.
    """
    namespaces = [vars(module) for module in model.modules()]
    inner = [
        value
        for namespace in namespaces
        for value in namespace.values()
        if isinstance(value, dict)
    ]
    before = [(mapping, dict(mapping)) for mapping in (*namespaces, *inner)]
    try:
        yield
    finally:
        for mapping, saved in before:
            if not _holds_the_same(mapping, saved):
                mapping.clear()
                mapping.update(saved)


def _holds_the_same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return list(first) == list(second) and all(first[k] is second[k] for k in first)


class GradientSigns:
    """The signs of a gradient, which no loss scale and no single layer can sway.

    Each unit's mean is taken out first. It follows the mean of the unit's inputs, on
    which even noise agrees with everything.

    Args:
        gradients: The gradient of each parameter.
    """

    def __init__(self, gradients: Mapping[Tensor, Tensor]) -> None:
        self.signs = {
            parameter: _signs(gradient) for parameter, gradient in gradients.items()
        }
        flags = [gradient.isfinite().all() for gradient in gradients.values()]
        self.is_finite = not flags or bool(torch.stack(flags).all())

    def agreement(self, other: GradientSigns) -> float | None:
        """Return the cosine over the common parameters; ``None`` if it is undefined."""
        pairs = [
            (signs, other.signs[parameter])
            for parameter, signs in self.signs.items()
            if parameter in other.signs
        ]
        if not (pairs and self.is_finite and other.is_finite):
            return None
        # Whole numbers, so that every rank comes to the same result.
        sums = [
            torch.stack([(a * b).sum(), (a * a).sum(), (b * b).sum()]) for a, b in pairs
        ]
        product, first, second = torch.stack(sums).sum(dim=0).tolist()
        return product / (first * second) ** 0.5 if first and second else None


def _signs(gradient: Tensor) -> Tensor:
    if gradient.ndim > 1 and (units := gradient.flatten(1)).shape[1] > 1:
        gradient = units - units.mean(dim=1, keepdim=True)
    return gradient.sign().to(torch.int8)
