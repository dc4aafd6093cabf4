"""How far two batches would move a model the same way."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor


class Direction:
    """The signs of a gradient, which no loss scale and no single layer can sway.

    Each unit's mean is taken out first. It follows the mean of the unit's inputs, on
    which even noise agrees with everything.

    Args:
        gradients: By parameter.
    """

    def __init__(self, gradients: Mapping[Tensor, Tensor]) -> None:
        self.signs = {parameter: _signs(one) for parameter, one in gradients.items()}
        flags = [one.isfinite().all() for one in gradients.values()]
        self.is_finite = not flags or bool(torch.stack(flags).all())

    def agreement(self, other: Direction) -> float | None:
        """The cosine over the parameters of both; ``None`` if that is not defined."""
        pairs = [
            (one, other.signs[p]) for p, one in self.signs.items() if p in other.signs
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
