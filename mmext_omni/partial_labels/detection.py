"""The rules of detection heads that score classes, or classes and objectness."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import ConfigError, quote_some
from ..utils.patching import intercepting
from ..utils.settings import type_name
from .batch import BatchGaps
from .rules import (
    Call,
    HeadRule,
    Needs,
    WrongSetting,
    activation_of,
    require_activation,
)

_TINY = 1e-12


class ClassScores(HeadRule):
    """For a head that calls ``loss(logits, labels, ...)`` on anchors or queries.

    The classes are on the last axis of ``logits``, and the background's label is the
    number of classes. ``labels`` may also be the first of a tuple, or have a score for
    each class.

    Args:
        loss: The head's attribute that holds the loss.
        image_by_image: Whether, in each call, the rows of ``logits`` go image by image,
            equally many for each. If not, batches of several sources are refused.
        method: The head's method within which the loss is called.
    """

    def __init__(
        self,
        loss: str = 'loss_cls',
        image_by_image: bool = False,
        method: str = 'loss_by_feat',
    ) -> None:
        self._loss, self._method = loss, method
        self._image_by_image = image_by_image

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        for name in (self._loss, self._method):
            if not hasattr(head, name):
                raise ConfigError(f'its rule names {name!r}, which it lacks.')
        activation_of(getattr(head, self._loss))
        if needs.is_mixed and not self._image_by_image:
            raise ConfigError(
                'its rule cannot tell the images of a batch apart, and '
                "combine='concat' gives them different sources."
            )

    def target(self, head: Any) -> tuple[object, str]:
        return head, self._method

    def run(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        loss, was_called = getattr(call.head, self._loss), False

        def class_loss(*args: Any, **kwargs: Any) -> Any:
            nonlocal was_called
            was_called = True
            return _class_loss(call.batch, activation_of(loss), None, *args, **kwargs)

        with intercepting(loss, 'forward', class_loss):
            losses = call.stock(*args, **kwargs)
        if not was_called:
            raise ConfigError(
                f'{type_name(call.head)}.{self._method} did not call {self._loss}, so '
                'its rule has no effect. Register another, or give the sources '
                "absent='all'."
            )
        return losses


class JoinedLevels(HeadRule):
    """For FCOS, whose loss gets the points of one level after another."""

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        require_activation(head.loss_cls, 'sigmoid')

    def run(self, call: Call, cls_scores: Sequence[Tensor], *args: Any) -> Any:
        images = None
        if call.batch.is_mixed:
            numbers = torch.arange(len(cls_scores[0]), device=cls_scores[0].device)
            by_level = [numbers.repeat_interleave(s[0, 0].numel()) for s in cls_scores]
            images = torch.cat(by_level)
        loss = partial(_class_loss, call.batch, 'sigmoid', images)
        with intercepting(call.head.loss_cls, 'forward', loss):
            return call.stock(cls_scores, *args)


class RoIScores(HeadRule):
    """For the box head of an R-CNN, which has a softmax with a background."""

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        require_activation(head.loss_cls, 'softmax')
        if (
            head.with_reg
            and not head.reg_class_agnostic
            and (names := needs.untrained_rows())
        ):
            raise WrongSetting(
                f'it predicts a box for each class, and {quote_some(names)} is only '
                'part of a coarse label. Give it reg_class_agnostic=True.'
            )
        samplers = getattr(model.roi_head, 'bbox_sampler', None)
        samplers = samplers if isinstance(samplers, list) else [samplers]
        if needs.is_mixed and any(hasattr(sampler, 'context') for sampler in samplers):
            raise WrongSetting(
                'its sampler mines hard examples without saying of which image, and '
                "combine='concat' mixes the sources' images. Use combine='sum'."
            )

    def target(self, head: Any) -> tuple[object, str]:
        return head, 'loss'

    def run(
        self,
        call: Call,
        cls_score: Tensor | None,
        bbox_pred: Tensor | None,
        rois: Tensor,
        labels: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if cls_score is not None:
            images = rois[:, 0].long()
            cls_score = call.batch.pool(cls_score, labels, images, with_background=True)
        return call.stock(cls_score, bbox_pred, rois, labels, *args, **kwargs)


def _class_loss(
    batch: BatchGaps,
    activation: str,
    images: Tensor | None,
    loss: Callable[..., Any],
    logits: Tensor,
    target: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    count = logits.shape[-1]
    labels = target[0] if isinstance(target, tuple) else target
    if labels.shape == logits.shape:
        best, labels = labels.max(-1)
        labels = labels.masked_fill(best <= 0, count)
    # In fp16, mmcv's CUDA kernel for the focal loss makes NaN of a probability of 0.
    rows, labels = logits.reshape(-1, count).float(), labels.flatten()
    if activation == 'softmax':
        rows = batch.pool(rows, labels, images, with_background=True)
    else:
        rows = batch.hide_unknown(
            batch.pool(rows, labels, images), labels == count, images
        )
    return loss(rows.view(logits.shape), target, *args, **kwargs)


class Objectness(HeadRule):
    """For YOLOX, which learns class scores on objects, and objectness everywhere.

    On the background, the loss gets the probability of an object *that the source
    labels*: objectness times the share of the class scores that is not unknown.
    """

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        require_activation(head.loss_obj, 'sigmoid')
        if any(gaps.coarse for gaps in needs.gaps):
            raise ConfigError('its rule cannot train on a coarse label.')

    def run(self, call: Call, cls_scores: Sequence[Tensor], *args: Any) -> Any:
        shares = [_known_share(call.batch, level).flatten(1) for level in cls_scores]
        share = torch.cat(shares, dim=1).view(-1, 1)
        with intercepting(call.head.loss_obj, 'forward', partial(_object_loss, share)):
            return call.stock(cls_scores, *args)


class ObjectnessByLevel(Objectness):
    """For YOLOv5, which has several priors at a point, and a loss for each level."""

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        super().check(head, model, needs)
        if head.ignore_iof_thr != -1:
            raise ConfigError('its rule does not work with ignore_iof_thr.')

    def run(self, call: Call, cls_scores: Sequence[Tensor], *args: Any) -> Any:
        priors = call.head.num_base_priors
        by_prior = (level.unflatten(1, (priors, -1)) for level in cls_scores)
        shares = (_known_share(call.batch, level.transpose(1, 2)) for level in by_prior)

        def next_level(*args: Any) -> Any:
            return _object_loss(next(shares), *args)

        with intercepting(call.head.loss_obj, 'forward', next_level):
            return call.stock(cls_scores, *args)


def _known_share(batch: BatchGaps, logits: Tensor) -> Tensor:
    """Return the part of the class scores, on axis 1, that the source could label."""
    scores = logits.detach().float().sigmoid() + _TINY
    known = scores.masked_fill(batch.unknown(logits), 0)
    return known.sum(1) / scores.sum(1)


def _object_loss(
    share: Tensor, loss: Callable[..., Any], logits: Tensor, target: Tensor
) -> Any:
    # logit(sigmoid(x) * s) = log(s) - log(1 - s + exp(-x))
    seen = share.log() - torch.logaddexp(torch.log1p(-share), -logits.float())
    return loss(torch.where(target > 0, logits, seen.to(logits.dtype)), target)
