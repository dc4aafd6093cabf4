"""Lets a source with boxes and no masks train all of an R-CNN but its mask head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dataset import BaseDataset
from torch import Tensor

from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.pipelines import transforms_of
from ..toolboxes.common.rows import has_masks
from ..utils.errors import ConfigError, quote_some
from .rules import Call, HeadRule, Needs, Untrained


def lacks_masks(dataset: object) -> bool:
    """Return whether a dataset's pipeline loads no masks, or its files have none."""
    loads = [t.with_mask for t in transforms_of(dataset) if hasattr(t, 'with_mask')]
    if not any(loads):
        return bool(loads)
    by_leaf = {has_masks(leaf) for leaf in leaves(dataset)} - {None}
    if len(by_leaf) > 1:
        raise ConfigError(
            'only some of the datasets that it joins have masks. Make a source of each.'
        )
    return by_leaf == {False}


class RowsWithBoxMasks:
    """Takes the place of ``get_data_info``, and gives each object its box as a mask.

    The pipeline can then stay as it is. No loss ever sees these masks.
    """

    def __init__(self, dataset: BaseDataset) -> None:
        self._dataset = dataset

    def __call__(self, row: int) -> dict[str, Any]:
        info = type(self._dataset).get_data_info(self._dataset, row)
        for instance in info.get('instances', ()):
            x1, y1, x2, y2 = instance['bbox']
            instance.setdefault('mask', [[x1, y1, x2, y1, x2, y2, x1, y2]])
        return info


class MaskHead(HeadRule):
    """For an R-CNN's mask head, which learns only from the images that have masks."""

    has_negatives = False

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        if needs.trains and all(gaps.lacks_masks for gaps in needs.gaps):
            raise Untrained(
                'no source has masks, so nothing trains it. Give LoadAnnotations '
                'with_mask=True, on files that have masks, or remove the mask head.'
            )
        if not head.class_agnostic and (
            names := needs.untrained_rows(needs_masks=True)
        ):
            raise Untrained(
                f'it predicts a mask for each class, and no source has masks of '
                f'{quote_some(names)}. Give it class_agnostic=True, so that all '
                'classes learn from the masks that there are.'
            )

    def target(self, head: Any) -> tuple[object, str]:
        return head, 'loss_and_target'

    def run(
        self,
        call: Call,
        mask_preds: Tensor,
        sampling_results: Sequence[Any],
        batch_gt_instances: Sequence[Any],
        rcnn_train_cfg: object,
    ) -> Any:
        images = range(len(sampling_results))
        kept = [image for image in images if not call.batch.of_image(image).lacks_masks]
        by_image = mask_preds.split([len(one.pos_priors) for one in sampling_results])
        if not kept:  # it stays in the graph, since DDP waits for every gradient
            nothing = mask_preds[:0]
            return dict(loss_mask=dict(loss_mask=nothing.sum()), mask_targets=nothing)
        return call.stock(
            mask_preds=torch.cat([by_image[image] for image in kept]),
            sampling_results=[sampling_results[image] for image in kept],
            batch_gt_instances=[batch_gt_instances[image] for image in kept],
            rcnn_train_cfg=rcnn_train_cfg,
        )


class MaskPadding(HeadRule):
    """For mmdet's preprocessor, which expects masks in all samples or in none."""

    has_negatives = False

    def target(self, head: Any) -> tuple[object, str]:
        return head, 'pad_gt_masks'

    def run(self, call: Call, samples: Sequence[Any]) -> None:
        for sample in samples:
            call.stock([sample])
