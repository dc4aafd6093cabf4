"""Stops a run whose weights have become NaN, before they replace a good checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from mmengine.dist import all_gather_object
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..compat.modules import unwrapped

#: The key in the message hub of the last report of a loss that was not finite. Only
#: rank 0 has a log file, so the error repeats it.
CAUSE = 'omni/not_finite'


class FiniteWeights:
    """Checks that a model's parameters and buffers hold no NaN or infinity.

    Build it as training starts. A tensor that is not finite by design at that point may
    stay so.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._by_design = {
            name
            for name, tensor in self._not_finite()
            if not (tensor.requires_grad and tensor.isnan().any())
        }

    def check(self, together: bool) -> None:
        """Raise a ``FloatingPointError`` if a weight is not finite.

        With ``together``, it is a collective, and raises on all ranks or on none.
        """
        diverged = (
            name for name, _ in self._not_finite() if name not in self._by_design
        )
        found = next(diverged, None), self._runner.message_hub.get_info(CAUSE, '')
        names, causes = zip(*(all_gather_object(found) if together else [found]))
        if name := next(filter(None, names), None):
            raise FloatingPointError(
                f'training has diverged by iteration {self._runner.iter + 1}: {name} '
                'holds NaN or infinity. The checkpoints are from before that. Lower '
                'the learning rate, set clip_grad, or look for a bad sample, and '
                'resume.' + ''.join(f'\n{cause}' for cause in causes if cause)
            )

    def _not_finite(self) -> Iterator[tuple[str, Tensor]]:
        model = unwrapped(self._runner.model)
        for name, tensor in _local_float_tensors(model.named_parameters()):
            if not tensor.isfinite().all():
                yield name, tensor
        for name, tensor in _local_float_tensors(model.named_buffers()):
            # Masks and running extremes may be infinite. A norm's statistics may not.
            is_statistic = name.endswith(('running_mean', 'running_var'))
            if (~tensor.isfinite() if is_statistic else tensor.isnan()).any():
                yield name, tensor


def has_nan_parameter(model: nn.Module) -> bool:
    """Return whether this rank's share of any parameter holds a NaN."""
    return any(
        t.isnan().any() for _, t in _local_float_tensors(model.named_parameters())
    )


def first_trained_weights(model: nn.Module) -> Tensor | None:
    """Return this rank's share of the first parameter that is trained.

    A NaN in a gradient flows back to there from almost anywhere in the model.
    """
    trained = ((n, p) for n, p in model.named_parameters() if p.requires_grad)
    with torch.no_grad():
        return next((t.detach() for _, t in _local_float_tensors(trained)), None)


def _local_float_tensors(
    named: Iterator[tuple[str, Tensor]],
) -> Iterator[tuple[str, Tensor]]:
    """Yield this rank's share of each dense tensor of floats."""
    for name, tensor in named:
        is_dense = not is_lazy(tensor) and tensor.layout == torch.strided
        if is_dense and tensor.is_floating_point():
            yield name, tensor.to_local() if hasattr(tensor, 'to_local') else tensor
