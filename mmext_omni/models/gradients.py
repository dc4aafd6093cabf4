"""The gradient of a batch, taken so that the run cannot tell."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from mmengine.dist import all_reduce_params
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.func import functional_call

from ..context import current_source
from ..ranks import on_any_rank
from ..sources.routes import model_for, serving


class Rehearsal:
    """Stands for a model, and runs its ``train_step`` on copies of all its tensors.

    Not ``autograd.grad`` on the real ones, which ``with_cp=True`` refuses.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._gradients: dict[Tensor, Tensor | None] = {}

    def train_step(self, batch: object, optim_wrapper: Any) -> None:
        """Take the gradient of a batch of the current source."""
        source = current_source()
        with serving(self._model, source):
            step = _TrainStep(model_for(self._model, source))
            parameters = dict(step.named_parameters())
            copies = {name: one.clone() for name, one in step.named_buffers()}
            for name, one in parameters.items():
                copies[name] = nn.Parameter(one.detach().clone(), one.requires_grad)
            with _keeping_attributes(step):
                functional_call(step, copies, (batch, _BackwardOnly(optim_wrapper)))
        self._gradients = {one: copies[name].grad for name, one in parameters.items()}

    def take_gradients(self) -> dict[Tensor, Tensor]:
        """By parameter, those that any rank has, summed over ranks. A collective."""
        own, self._gradients = self._gradients, {}
        is_used = on_any_rank([gradient is not None for gradient in own.values()])
        gradients = {
            parameter: torch.zeros_like(parameter) if one is None else one.to_dense()
            for (parameter, one), used in zip(own.items(), is_used)
            if used
        }
        all_reduce_params(list(gradients.values()), bucket_size_mb=25)
        return gradients


class _TrainStep(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: object, wrapper: object) -> None:
        self.model.train_step(batch, optim_wrapper=wrapper)


class _BackwardOnly:
    """An optimizer wrapper with the real one's precision, which updates nothing."""

    def __init__(self, wrapper: OptimWrapper) -> None:
        self._wrapper = wrapper

    def optim_context(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._wrapper.optim_context(model)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        scaler = getattr(self._wrapper, 'loss_scaler', None)
        (loss if scaler is None else scaler.scale(loss)).backward(**kwargs)

    def update_params(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        self.backward(loss)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss

    def should_update(self) -> bool:
        return False

    def step(self, **kwargs: object) -> None:
        pass

    def zero_grad(self, **kwargs: object) -> None:
        pass


@contextmanager
def _keeping_attributes(model: nn.Module) -> Iterator[None]:
    """Undo what modules assign to themselves inside: a counter, a drawn input size.

    Also to their dicts: ``functional_call`` leaves its copies in a module that stands
    twice in the tree.
    """
    own = [vars(module) for module in model.modules()]
    inner = [one for each in own for one in each.values() if isinstance(one, dict)]
    before = [(mapping, dict(mapping)) for mapping in (*own, *inner)]
    try:
        yield
    finally:
        for mapping, former in before:
            if not _holds_the_same(mapping, former):
                mapping.clear()
                mapping.update(former)


def _holds_the_same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return list(first) == list(second) and all(first[k] is second[k] for k in first)
