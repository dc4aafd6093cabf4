"""Small networks for 8 by 8 digits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from ..utils.context import current_source


def _trunk(width: int, norm: bool = False) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in (64, width):
        layers.append(nn.Linear(inputs, width))
        if norm:
            layers.append(nn.BatchNorm1d(width))
        layers.append(nn.ReLU())
    return nn.Sequential(*layers)


@MODELS.register_module()
class DigitClassifier(BaseModel):
    """An MLP with one head for all sources, or one for each.

    Args:
        heads: Each source's number of classes, main first. By default they share ten.
        width: The hidden layers' size.
        norm: Whether the hidden layers have BatchNorm.
    """

    def __init__(
        self,
        heads: Mapping[str, int] | None = None,
        width: int = 128,
        norm: bool = False,
    ) -> None:
        super().__init__()
        self.trunk = _trunk(width, norm)
        sizes = heads or dict(main=10)
        self.heads = nn.ModuleDict(
            {n: nn.Linear(width, size) for n, size in sizes.items()}
        )

    def forward(self, inputs: Tensor, labels: Tensor, mode: str = 'tensor') -> Any:
        source = current_source() or ''
        head = self.heads[source if source in self.heads else next(iter(self.heads))]
        scores = head(self.trunk(inputs))
        if mode == 'loss':
            return dict(loss=functional.cross_entropy(scores, labels))
        if mode == 'predict':
            pairs = zip(scores.argmax(dim=1).tolist(), labels.tolist())
            return [dict(prediction=guess, label=label) for guess, label in pairs]
        return scores


@MODELS.register_module()
class DigitEmbedder(BaseModel):
    """Embeds digits with a triplet loss on each batch's hardest pairs."""

    def __init__(self, size: int = 16, width: int = 128, margin: float = 0.3) -> None:
        super().__init__()
        self.network = nn.Sequential(_trunk(width), nn.Linear(width, size))
        self.margin = margin

    def forward(self, inputs: Tensor, labels: Tensor, mode: str = 'tensor') -> Any:
        embeddings = functional.normalize(self.network(inputs))
        if mode == 'loss':
            similarity = embeddings @ embeddings.T
            same = labels[:, None] == labels
            worst_match = similarity.masked_fill(~same, torch.inf).amin(dim=1)
            best_impostor = similarity.masked_fill(same, -torch.inf).amax(dim=1)
            return dict(loss=(best_impostor - worst_match + self.margin).relu().mean())
        if mode == 'predict':
            pairs = zip(embeddings.cpu(), labels.tolist())
            return [dict(embedding=point, label=label) for point, label in pairs]
        return embeddings
