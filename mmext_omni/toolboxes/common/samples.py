"""Where data samples keep their labels, and how each kind is renumbered."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.structures import BaseDataElement, InstanceData, PixelData
from torch import Tensor

from ...errors import ConfigError

DROPPED = -1


@dataclass(frozen=True)
class Renumbering:
    """New labels for old ones.

    Args:
        table: The new label of each old one, or ``DROPPED``.
        names: Those of the new labels.
        ignored: What a dropped pixel becomes; ``None`` leaves semantic maps alone.
    """

    table: tuple[int, ...]
    names: tuple[str, ...]
    ignored: int | None

    def changes(self, sample: BaseDataElement) -> dict[str, Any]:
        """A new value for each field of ``sample`` that holds labels."""
        if 'pred_panoptic_seg' in sample:
            raise ConfigError("labels cannot map panoptic results. Set labels='own'.")
        rules: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(('gt_instances', 'pred_instances'), self._instances),
            **dict.fromkeys(('gt_sem_seg', 'pred_sem_seg'), self._pixels),
            **dict.fromkeys(('gt_label', 'pred_label'), self._labels),
            **dict.fromkeys(('gt_score', 'pred_score'), self._scores),
            'ignored_instances': self._instances,
            'seg_logits': self._logits,
        }
        new = {key: rules[key](value) for key, value in sample.items() if key in rules}
        if 'pred_label' in new and not len(new['pred_label']):
            new['pred_label'] = self._second_choice(sample, new)
        return {key: value for key, value in new.items() if value is not None}

    def metainfo_changes(self, sample: BaseDataElement) -> dict[str, Any]:
        """The same for its metainfo, from which mmdet's metrics may read the truth."""
        new: dict[str, Any] = {}
        if 'num_classes' in sample.metainfo_keys():
            new['num_classes'] = len(self.names)
        if 'instances' in sample.metainfo_keys():
            pairs = ((one, self.table[one['bbox_label']]) for one in sample.instances)
            new['instances'] = [dict(one, bbox_label=n) for one, n in pairs if n >= 0]
        if 'text' in sample.metainfo_keys() and 'gt_instances' in sample:
            if isinstance(sample.text, str):  # else a name for each label, as for GLIP
                raise ConfigError("labels cannot map a caption. Set labels='own'.")
            new['text'] = self.names
        return new

    def _look_up(self, labels: Tensor) -> Tensor:
        table = torch.tensor([*self.table, DROPPED], device=labels.device)
        known = (labels >= 0) & (labels.long() < len(self.table))
        return table[torch.where(known, labels.long(), len(self.table))]

    def _labels(self, labels: Tensor) -> Tensor:
        new = self._look_up(labels := torch.as_tensor(labels))
        return new[(new != DROPPED) | (labels < 0)]

    def _instances(self, instances: InstanceData) -> InstanceData | None:
        if 'labels' not in instances:
            return None
        kept = (labels := self._look_up(instances.labels)) != DROPPED
        instances = instances.new() if kept.all() else instances[kept]
        instances.labels = labels[kept]
        return instances

    def _pixels(self, pixels: PixelData) -> PixelData | None:
        if self.ignored is None:
            return None
        new = {key: self._look_up(labels) for key, labels in pixels.items()}
        filled = {k: v.masked_fill(v == DROPPED, self.ignored) for k, v in new.items()}
        return pixels.new(**filled)

    def _scores(self, scores: Tensor) -> Tensor:
        new = self._look_up(torch.arange(len(scores), device=scores.device))
        total = scores.new_zeros(len(self.names), *scores.shape[1:])
        return total.index_add(0, new[new != DROPPED], scores[new != DROPPED])

    def _logits(self, logits: PixelData) -> PixelData | None:
        is_binary = len(logits.data) == 1
        return None if is_binary else logits.new(data=self._scores(logits.data))

    def _second_choice(self, sample: BaseDataElement, new: dict[str, Any]) -> Tensor:
        """For a classifier that picks one label, when that one is dropped."""
        if len(sample.pred_label) != 1:
            return new['pred_label']
        if 'pred_score' not in new:
            return torch.full_like(sample.pred_label, DROPPED)
        is_softmax = abs(float(sample.pred_score.sum()) - 1) < 1e-2
        return new['pred_score'].argmax()[None] if is_softmax else new['pred_label']
