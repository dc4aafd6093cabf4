"""The rules of heads whose assigner looks at the class scores, as DETR's does.

An object with a coarse label has the number of one of its classes. Left alone, the
assigner would pass over a prediction of any of the others, and make a negative of it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from mmengine.structures import InstanceData
from torch import Tensor

from ..utils.patching import intercepting
from .batch import UNSEEN, BatchGaps
from .detection import ClassScores
from .rules import Call


class AssignedByScore(ClassScores):
    """For a head that calls ``assigner.assign`` on each image's logits."""

    def __init__(self) -> None:
        super().__init__(image_by_image=True)

    def run(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        if not call.batch.has_coarse_labels:
            return super().run(call, *args, **kwargs)
        with self._assigning(call, [*args, *kwargs.values()]):
            return super().run(call, *args, **kwargs)

    def _assigning(self, call: Call, arguments: Sequence[Any]) -> Any:
        lists = (one for one in arguments if isinstance(one, list) and one)
        truths = next(one for one in lists if isinstance(one[0], InstanceData))
        coarse = {
            id(one): call.batch.of_image(n).coarse for n, one in enumerate(truths)
        }

        def assign(
            stock: Any, pred_instances: Any, gt_instances: Any, *a: Any, **k: Any
        ) -> Any:
            seen, labels = pred_instances.new(), gt_instances.labels.tolist()
            seen.scores = _pooled(seen.scores, coarse[id(gt_instances)], labels)
            return stock(seen, gt_instances, *a, **k)

        return intercepting(call.head.assigner, 'assign', assign)


class AssignedInBatches(AssignedByScore):
    """For YOLOv8, whose assigner gets the probabilities of a whole batch."""

    def _assigning(self, call: Call, arguments: Sequence[Any]) -> Any:
        return intercepting(call.head.assigner, 'forward', partial(_assign, call.batch))


def _assign(
    batch: BatchGaps,
    stock: Callable[..., Any],
    boxes: Tensor,
    scores: Tensor,
    *args: Any,
) -> Any:
    seen = scores.clone()
    for image, own in enumerate(scores):
        for label, members in batch.of_image(image).coarse.items():
            total = own[:, sorted(members)].float().logit(1e-7).logsumexp(1)
            seen[image, :, label] = total.sigmoid()
    return stock(boxes, seen, *args)


def _pooled(
    logits: Tensor, coarse: Mapping[int, frozenset[int]], labels: Collection[int]
) -> Tensor:
    """Give each coarse label among an image's ``labels`` the logits of its classes."""
    seen = logits.detach().clone()
    for label in coarse.keys() & labels:
        seen[:, label] = logits.detach()[:, sorted(coarse[label])].logsumexp(1)
        seen[:, sorted(coarse[label].difference(labels))] = UNSEEN  # for a softmax
    return seen
