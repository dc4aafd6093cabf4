"""The rule of an RPN, which has no class scores, and so asks the box head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat.ancestry import is_a
from ..evaluation.engine import eval_mode
from ..utils.errors import ConfigError
from ..utils.patching import intercepting
from .rules import Call, HeadRule, Needs

#: For so many of an image's sampled negatives, the box head is asked. They are those
#: with the highest objectness, since the others have next to no loss.
ASKED = 32


class Proposals(HeadRule):
    """Spares a negative anchor, as far as the box head sees an unknown class in it."""

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        if not (head.use_sigmoid_cls and hasattr(model, 'roi_head')):
            raise ConfigError('it needs a sigmoid, and a two-stage detector around it.')

    def target(self, head: Any) -> tuple[object, str]:
        return head, 'loss_and_predict'

    def run(
        self, call: Call, features: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if not any(gaps.unknown for gaps in call.batch.sources):
            return call.stock(features, *args, **kwargs)
        with intercepting(call.head, 'loss_by_feat', partial(_loss, call, features)):
            return call.stock(features, *args, **kwargs)


def _loss(
    call: Call,
    features: Sequence[Tensor],
    loss_by_feat: Callable[..., Any],
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    *args: Any,
) -> Any:
    head = call.head

    @torch.no_grad()
    def reweighted(get_targets: Any, anchors: Any, *args: Any, **kwargs: Any) -> Any:
        labels, weights, *others = get_targets(anchors, *args, **kwargs)
        weight = torch.cat(weights, dim=1)
        is_negative = (torch.cat(labels, dim=1) == head.num_classes) & (weight > 0)
        objectness = _by_anchor(logits, 1)[..., 0].masked_fill(~is_negative, -torch.inf)
        asked = objectness.topk(min(ASKED, weight.shape[1])).indices
        images = torch.arange(len(asked), device=asked.device)[:, None].expand_as(asked)

        boxes = head.bbox_coder.decode(
            torch.cat(anchors[0])[asked.flatten()],  # all images have the same
            _by_anchor(deltas, 4)[images, asked].flatten(0, 1).float(),
        )
        unknown = _unknown_probability(call, features, images.flatten(), boxes)
        weight[images, asked] *= 1 - unknown.view_as(asked) * is_negative[images, asked]
        return labels, weight.split([w.shape[1] for w in weights], dim=1), *others

    with intercepting(head, 'get_targets', reweighted):
        return loss_by_feat(logits, deltas, *args)


def _by_anchor(levels: Sequence[Tensor], width: int) -> Tensor:
    """Turn the levels' maps into (images, anchors, width), in the anchors' order."""
    flat = [
        level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in levels
    ]
    return torch.cat(flat, dim=1)


def _unknown_probability(
    call: Call, features: Sequence[Tensor], images: Tensor, boxes: Tensor
) -> Tensor:
    roi_head = call.model.roi_head
    rois = torch.cat([images[:, None].to(boxes), boxes], dim=1)
    stage = [0] if is_a(roi_head, 'mmdet.CascadeRoIHead') else []
    with eval_mode(roi_head):  # so that BatchNorm's statistics stay as they are
        logits = roi_head._bbox_forward(*stage, features, rois)['cls_score']
    torch.clear_autocast_cache()  # or the weights' casts would stay without a gradient
    return (logits.float().softmax(1) * call.batch.unknown(logits, images)).sum(1)
