"""The rules of mmpretrain's classifiers, with Mixup and CutMix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..compat.ancestry import is_a
from ..utils.errors import ConfigError
from ..utils.patching import intercepting
from .batch import UNSEEN, BatchGaps
from .rules import Call, HeadRule, Needs, activation_of, require_activation


class BatchAugments(HeadRule):
    """For the preprocessor: notes how Mixup or CutMix blends several sources.

    They blend scores linearly. So an identity matrix that goes through with the scores
    comes back as each image's share in each blend.
    """

    has_negatives = False

    def target(self, head: Any) -> tuple[object, str]:
        return head, 'forward'

    def run(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        call.batch.blend = None
        if not call.batch.is_mixed or call.head.batch_augments is None:
            return call.stock(*args, **kwargs)
        with intercepting(call.head, 'batch_augments', partial(_augment, call.batch)):
            return call.stock(*args, **kwargs)


def _augment(
    batch: BatchGaps, augment: Callable[..., Any], inputs: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor]:
    identity = torch.eye(len(scores), device=scores.device)
    inputs, both = augment(inputs, torch.cat([scores.float(), identity], dim=1))
    blended, shares = both.split([scores.shape[1], len(scores)], dim=1)
    batch.blend = shares, scores.float()
    return inputs, blended


class SingleLabel(HeadRule):
    """For a head that gives an image one class, so that only coarse labels matter.

    A coarse label gets the sum of its classes' probabilities. Under Mixup or label
    smoothing, its part of the soft target is divided among its classes as the model's
    own probabilities are, which has the same gradient.
    """

    has_negatives = False

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        activation_of(head.loss_module)
        if any(gaps.unknown for gaps in needs.gaps):
            raise ConfigError(
                'it is no MultiLabelClsHead, and its images have several labels.'
            )

    def target(self, head: Any) -> tuple[object, str]:
        return head, '_get_loss'

    def run(
        self, call: Call, logits: Tensor, samples: Sequence[Any], **kwargs: Any
    ) -> Any:
        loss = call.head.loss_module
        if 'gt_score' in samples[0] or is_a(loss, 'mmpretrain.LabelSmoothLoss'):
            with intercepting(loss, 'forward', partial(_soft_loss, call.batch)):
                return call.stock(logits, samples, **kwargs)
        labels = torch.cat([sample.gt_label for sample in samples])
        return call.stock(call.batch.pool(logits, labels), samples, **kwargs)


def _soft_loss(
    batch: BatchGaps,
    loss: Callable[..., Any],
    logits: Tensor,
    target: Tensor,
    **kwargs: Any,
) -> Any:
    if target.ndim == 1:
        target = functional.one_hot(target, logits.shape[1])
    divided = target.float().clone()
    for label, members, weight in _coarse_labels(batch, logits, target):
        within = logits.detach().float().masked_fill(~members, UNSEEN).softmax(1)
        divided[:, label] -= weight
        divided += weight[:, None] * within
    return loss(logits, divided, **kwargs)


class MultiLabel(HeadRule):
    """For a head with a sigmoid for each class. An unknown class has no loss.

    In a blend, that holds for a class that is unknown in any of its images, unless
    another of them has it.
    """

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        require_activation(head.loss_module, 'sigmoid')

    def target(self, head: Any) -> tuple[object, str]:
        return head.loss_module, 'forward'

    def run(
        self, call: Call, logits: Tensor, target: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        batch = call.batch
        unseen = batch.unknown(logits).expand_as(logits)
        if batch.blend is not None:
            unseen = (batch.blend[0] > 0).float() @ unseen.float() > 0
        seen = logits.clone()
        for label, members, weight in _coarse_labels(batch, logits, target):
            total = logits[:, members].logsumexp(1).to(logits.dtype)
            seen[:, label] = torch.where(weight > 0, total, seen[:, label])
            unseen = unseen | ((weight > 0)[:, None] & members)
        seen = seen.masked_fill(unseen & (target == 0), UNSEEN)
        return call.stock(seen, target, *args, **kwargs)


def _coarse_labels(
    batch: BatchGaps, logits: Tensor, target: Tensor
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each coarse label, its classes, and its part of each image's target."""
    tables = batch.tables(logits)
    shares, scores = batch.blend or (None, target.float())
    for source, gaps in enumerate(batch.sources):
        for label in gaps.coarse:
            weight = scores[:, label] * (tables.source == source)
            blended = weight if shares is None else (shares * weight).sum(1)
            yield label, tables.members[tables.group[source, label]], blended
