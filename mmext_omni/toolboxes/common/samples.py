"""Renumbers the labels in data samples: a model's predictions, and streams' targets."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.structures import BaseDataElement, InstanceData, PixelData
from mmengine.utils import apply_to
from torch import Tensor

from ...utils.errors import ConfigError
from .renumbering import (
    DEFAULT_VOID,
    DROPPED,
    Renumbering,
    check_mask_values,
    refuse_unknown_fields,
)
from .rows import changed_annotations

#: A pixel of mmdet's panoptic result is its label, plus this times its instance.
_INSTANCE_OFFSET = 1000
#: Fields whose names mention classes, but which hold no label.
_HARMLESS = ('num_classes', 'label_map', 'reduce_zero_label')


def change_samples(
    data: object,
    change: Callable[[BaseDataElement], dict[str, Any]],
    required: str = '',
) -> Any:
    """Return a copy of ``data``, with ``change`` applied to each data sample.

    Args:
        data: A sample, a batch, or a model's outputs.
        change: Returns a sample's new values by key, for its data and its metainfo.
        required: ``'gt_'`` or ``'pred_'``, if a field with that prefix must change.
    """
    changed: set[str] = set()

    def copy(sample: BaseDataElement) -> BaseDataElement:
        fields, new = change(sample), sample.new()
        changed.update(fields)
        metainfo_keys = set(sample.metainfo_keys())
        new.set_metainfo({k: v for k, v in fields.items() if k in metainfo_keys})
        new.set_data({k: v for k, v in fields.items() if k not in metainfo_keys})
        return new

    data = apply_to(data, lambda item: isinstance(item, BaseDataElement), copy)
    if required and not any(key.startswith(required) for key in changed):
        fields = ', '.join(
            required + name for name in ('label', 'instances', 'sem_seg')
        )
        raise ConfigError(
            f"its classes are not numbered as the model's, and there is no data sample "
            f'with one of {fields} to renumber. Number its annotations as the model '
            "does, and say labels='own'."
        )
    return data


@dataclass(frozen=True)
class SampleRenumbering:
    """Applies a ``Renumbering`` to the fields of a data sample.

    Args:
        labels: The new labels.
        required: ``'gt_'`` or ``'pred_'``: refuse data with no known field of that
            prefix.
        voids: Refuse a mask with a value that is neither a label nor one of these.
        is_strict: Refuse an unknown field that may hold labels.
        keeps_rivals: Keep a classifier's scores for dropped labels, after the others,
            so that they still compete.
        adds_odds: Scores come from sigmoids, so those of one new label add up as odds.
    """

    labels: Renumbering
    required: str = ''
    voids: Collection[int] | None = None
    is_strict: bool = False
    keeps_rivals: bool = False
    adds_odds: bool = False

    def __call__(self, data: object) -> Any:
        """Return a copy of a sample, a batch or a model's outputs, with new labels."""
        for sample in data if isinstance(data, (list, tuple)) else [data]:
            if isinstance(sample, Mapping):
                self._refuse_unknown(sample, ('data_samples',))
        return change_samples(data, self._new_fields, self.required)

    def _refuse_unknown(self, fields: Any, known: Collection[str]) -> None:
        if self.is_strict:
            refuse_unknown_fields(fields.items(), known)

    def _new_fields(self, sample: BaseDataElement) -> dict[str, Any]:
        rules: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(('gt_instances', 'pred_instances'), self._instances),
            **dict.fromkeys(('gt_label', 'pred_label'), self._image_labels),
            **dict.fromkeys(('gt_score', 'pred_score'), self._image_scores),
            **dict.fromkeys(('gt_panoptic_seg', 'pred_panoptic_seg'), self._panoptic),
            'ignored_instances': self._instances,
            'gt_sem_seg': self._true_pixels,
            'pred_sem_seg': self._predicted_pixels,
            'seg_logits': self._logits,
        }
        fields = dict(sample.all_items())
        has_caption = isinstance(fields.get('text'), str) and 'gt_instances' in sample
        if has_caption and self.is_strict:
            raise ConfigError(
                'its labels point into a caption, which cannot be mapped. Say '
                "labels='own'."
            )
        new = changed_annotations(
            {key: value for key, value in fields.items() if key not in rules},
            self.labels,
        )
        self._refuse_unknown(fields, (*rules, *new, *_HARMLESS))
        new.update({key: rules[key](fields[key]) for key in rules if key in fields})
        if 'num_classes' in fields:
            new['num_classes'] = self._score_count
        if self.required == 'gt_' and _lost_its_label(sample, new):
            raise ConfigError(
                'labels drops the class of an image, and its loader cannot leave that '
                'out. Leave such images out yourself.'
            )
        if 'pred_label' in new and not len(new['pred_label']):
            new['pred_label'] = self._second_choice(sample, new)
        return {key: value for key, value in new.items() if value is not None}

    @property
    def _image_table(self) -> list[int]:
        table, count = list(self.labels.table), len(self.labels.names)
        if self.keeps_rivals:
            rivals = iter(range(count, count + len(table)))
            table = [next(rivals) if new == DROPPED else new for new in table]
        return table

    def _instances(self, instances: InstanceData) -> InstanceData | None:
        self._refuse_unknown(instances, ('labels',))
        if 'labels' not in instances:
            return None
        labels = _look_up(instances.labels, self.labels.table)
        kept = labels != DROPPED
        instances = instances.new() if kept.all() else instances[kept]
        instances.labels = labels[kept]
        return instances

    def _true_pixels(self, pixels: PixelData) -> PixelData | None:
        if self.voids is not None and self.labels.void is not None:
            for mask in pixels.values():
                check_mask_values(mask.numpy(), len(self.labels.table), self.voids)
        return self._pixels(pixels, self.labels.void)

    def _predicted_pixels(self, pixels: PixelData) -> PixelData | None:
        # No class has this number, so it is a miss, whatever the metric ignores.
        miss = max(DEFAULT_VOID, len(self.labels.names))
        return self._pixels(pixels, None if self.labels.void is None else miss)

    def _pixels(self, pixels: PixelData, filler: int | None) -> PixelData | None:
        if filler is None:
            return None
        new = {key: _look_up(mask, self.labels.table) for key, mask in pixels.items()}
        return pixels.new(
            **{k: v.masked_fill(v == DROPPED, filler) for k, v in new.items()}
        )

    def _panoptic(self, pixels: PixelData) -> PixelData:
        old, void = pixels.sem_seg, len(self.labels.names)
        labels = _look_up(old % _INSTANCE_OFFSET, self.labels.table)
        new = old - old % _INSTANCE_OFFSET + labels
        return pixels.new(sem_seg=new.masked_fill(labels == DROPPED, void))

    def _logits(self, logits: PixelData) -> PixelData | None:
        if len(logits.data) == 1:  # binary
            return None
        data = logits.data.new_zeros(len(self.labels.names), *logits.data.shape[1:])
        for new in set(self.labels.table) - {DROPPED}:
            old = [old for old, label in enumerate(self.labels.table) if label == new]
            data[new] = logits.data[old].amax(0)  # as the predicted label was chosen
        return logits.new(data=data)

    def _image_labels(self, labels: Tensor) -> Tensor:
        labels = torch.as_tensor(labels)
        if labels.is_floating_point():  # mmaction2's one-hot
            return self._image_scores(labels).clamp(max=1)
        new = _look_up(labels, self._image_table)
        return new[(new != DROPPED) | (labels < 0)]

    def _image_scores(self, scores: Any) -> Any:
        if isinstance(scores, Mapping):  # mmaction2 has one for each modality
            return {key: self._image_scores(value) for key, value in scores.items()}
        if not self.adds_odds:
            return _move_scores(scores, self._image_table, self._score_count)
        odds = scores.float() / (1 - scores.float()).clamp(min=1e-12)
        odds = _move_scores(odds, self._image_table, self._score_count)
        return odds / (1 + odds)

    @property
    def _score_count(self) -> int:
        return max(len(self.labels.names), max(self._image_table) + 1)

    def _second_choice(self, sample: BaseDataElement, new: dict[str, Any]) -> Tensor:
        """Predict again for a classifier whose only predicted label is dropped."""
        if len(sample.pred_label) != 1:
            return new['pred_label']
        if not isinstance(new.get('pred_score'), Tensor):
            return torch.full_like(sample.pred_label, DROPPED)
        is_softmax = abs(float(sample.pred_score.sum()) - 1) < 1e-2
        return new['pred_score'].argmax()[None] if is_softmax else new['pred_label']


def _lost_its_label(sample: BaseDataElement, new: dict[str, Any]) -> bool:
    if 'gt_label' not in new:
        return False
    return len(new['gt_label']) == 0 and sample.gt_label.numel() > 0


def _look_up(labels: Tensor, table: Any) -> Tensor:
    """Return the new labels, with ``DROPPED`` for any that the table lacks."""
    padded = torch.tensor([*table, DROPPED], device=labels.device)
    known = (labels >= 0) & (labels.long() < len(table))
    return padded[torch.where(known, labels.long(), len(table))]


def _move_scores(scores: Tensor, table: Any, count: int) -> Tensor:
    new = _look_up(torch.arange(len(scores), device=scores.device), table)
    total = scores.new_zeros(count, *scores.shape[1:])
    return total.index_add(0, new[new != DROPPED], scores[new != DROPPED])
