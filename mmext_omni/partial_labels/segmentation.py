"""The rules of semantic segmentation heads: by pixel, and by query."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..compat.ancestry import is_a
from ..utils.errors import ConfigError, quote_some
from ..utils.patching import intercepting
from .rules import Call, HeadRule, Needs, activation_of, require_activation


class PixelScores(HeadRule):
    """For an mmseg head whose ``loss_by_feat`` takes a map of logits, or several.

    The logits are changed before the head's losses, its OHEM sampler and its accuracy
    see them.
    """

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        # Without those, a labelled pixel is as stock, and any other is void.
        if any(gaps.coarse for gaps in needs.gaps):
            for loss in _losses(head):
                activation_of(loss)

    def run(self, call: Call, logits: Any, samples: Sequence[Any]) -> Any:
        if isinstance(logits, Tensor):
            return call.stock(_as_seen(call, logits, samples), samples)
        return call.stock([_as_seen(call, one, samples) for one in logits], samples)


def _as_seen(call: Call, logits: Tensor, samples: Sequence[Any]) -> Tensor:
    """Return ``logits`` at the masks' size, as each image's source would see them."""
    head, batch = call.head, call.batch
    # mmseg's Dice takes a void pixel for a negative of every class.
    scores_void = any(is_a(loss, 'mmseg.DiceLoss') for loss in _losses(head))
    if logits.shape[1] == 1 or not (batch.has_coarse_labels or scores_void):
        return logits
    labels = torch.cat([sample.gt_sem_seg.data for sample in samples])
    logits = functional.interpolate(
        logits, labels.shape[1:], mode='bilinear', align_corners=head.align_corners
    )
    logits = batch.pool(logits, labels)
    if scores_void:
        logits = batch.hide_unknown(logits, labels == head.ignore_index)
    return logits


def _losses(head: Any) -> Sequence[nn.Module]:
    losses = head.loss_decode
    return list(losses) if isinstance(losses, nn.ModuleList) else [losses]


class SegmentQueries(HeadRule):
    """For mmseg's Mask2Former, which makes one segment of all pixels of a label.

    The pixels of a background or a coarse label are no segment of any one class. So
    they make no target, and a query that finds one of their classes is not punished.
    """

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        require_activation(head.loss_cls, 'softmax')
        unknown = [gaps.without_coarse_labels().unknown for gaps in needs.gaps]
        never, maps = frozenset.intersection(*unknown), filter(None, needs.class_maps)
        if needs.trains and never:
            names = next(maps).classes.names
            raise ConfigError(
                'it learns a class only from a source that labels it by itself, and '
                f'{quote_some([names[label] for label in sorted(never)])} is part of a '
                'background or a coarse label in all of them.'
            )

    def run(
        self,
        call: Call,
        cls_scores: Sequence[Tensor],
        masks: Sequence[Tensor],
        segments: Sequence[Any],
        metas: Sequence[Any],
    ) -> Any:
        batch, kept = call.batch, []
        for image, found in enumerate(segments):
            coarse = found.labels.new_tensor(list(batch.of_image(image).coarse))
            kept.append(found[~torch.isin(found.labels, coarse)])

        def class_loss(
            loss: Any, logits: Tensor, labels: Tensor, *a: Any, **k: Any
        ) -> Any:
            seen = batch.without_coarse_labels.pool(
                logits, labels, with_background=True
            )
            return loss(seen, labels, *a, **k)

        with intercepting(call.head.loss_cls, 'forward', class_loss):
            return call.stock(cls_scores, masks, kept, metas)
