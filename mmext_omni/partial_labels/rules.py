"""``HeadRule``, which fits one head's loss to a batch, and the losses that it knows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..compat.ancestry import owner_of
from ..labels.matching import ClassMap
from ..toolboxes.common.renumbering import DROPPED
from ..utils.errors import ConfigError
from ..utils.settings import type_name
from .batch import BatchGaps, Gaps

#: What each loss makes of logits: ``'sigmoid'``, ``'softmax'``, or ``None`` if its
#: ``use_sigmoid`` says. A key is the class that defines its ``forward``.
LOSSES: dict[str, str | None] = {
    'mmdet.CrossEntropyLoss': None,
    'mmdet.FocalLoss': 'sigmoid',
    'mmdet.QualityFocalLoss': 'sigmoid',
    'mmpretrain.AsymmetricLoss': None,
    'mmpretrain.CrossEntropyLoss': None,
    'mmpretrain.FocalLoss': 'sigmoid',
    'mmpretrain.LabelSmoothLoss': 'softmax',
    'mmseg.CrossEntropyLoss': None,
    'mmseg.DiceLoss': None,
    'mmseg.OhemCrossEntropy': 'softmax',
}


class Needs(NamedTuple):
    """What the rules of one model have to allow for.

    Args:
        gaps: The gaps of each of its datasets.
        class_maps: The map of each; ``None`` if its numbers are used as they are.
        is_mixed: Whether a batch may hold images with different gaps.
        trains: Whether the datasets are trained on, and not only scored.
    """

    gaps: Sequence[Gaps]
    class_maps: Sequence[ClassMap | None]
    is_mixed: bool = False
    trains: bool = True

    def untrained_rows(self, needs_masks: bool = False) -> list[str]:
        """Name the classes whose rows of a box or mask layer nothing would train."""
        maps = [class_map for class_map in self.class_maps if class_map]
        if not self.trains or len(maps) < len(self.class_maps):
            return []
        learnt: set[int] = set()
        trained: set[int] = set()
        for gaps, class_map in zip(self.gaps, maps):
            labels = set(class_map.label_of.values()) - {DROPPED}
            learnt.update(labels, *gaps.coarse.values())
            if not (needs_masks and gaps.lacks_masks):
                trained |= labels
        return [maps[0].classes.names[label] for label in sorted(learnt - trained)]


class WrongSetting(ConfigError):
    """A head has a rule, but a setting stands in its way. The message has the fix."""


class Untrained(WrongSetting):
    """No source would train a part of a head, which matters less if it is trained."""


class Call(NamedTuple):
    """An intercepted call: its head, that head's model, the batch, and the method."""

    head: Any
    model: Any
    batch: BatchGaps
    stock: Callable[..., Any]


class HeadRule:
    """Intercepts one method of a head, on a batch that has gaps.

    A subclass names the method in ``target``. Its ``run`` changes the logits with
    ``call.batch.hide_unknown`` or ``call.batch.pool``, and calls ``call.stock``.
    """

    #: Whether the head learns that what has no label is not there.
    has_negatives = True

    def check(self, head: Any, model: Any, needs: Needs) -> None:
        """Raise a ``ConfigError`` that says why, if the rule cannot serve ``head``."""

    def target(self, head: Any) -> tuple[object, str] | None:
        """Return the object and the name of the method to intercept, if any."""
        return head, 'loss_by_feat'

    def run(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the method, which ``call.stock`` is, with its arguments."""
        raise NotImplementedError


class StockLoss(HeadRule):
    """For a model or a head whose own loss, if it has one, needs no change."""

    has_negatives = False

    def target(self, head: Any) -> None:
        return None


def activation_of(loss: nn.Module) -> str:
    """Return ``'sigmoid'`` or ``'softmax'``, or refuse a loss that is not known."""
    name = owner_of(type(loss), 'forward')
    if name not in LOSSES:
        raise ConfigError(f'its loss, {type_name(loss)}, is not known.')
    if getattr(loss, 'activated', False) or not getattr(loss, 'activate', True):
        raise ConfigError(f'its {type_name(loss)} takes probabilities, and not logits.')
    return LOSSES[name] or ('sigmoid' if loss.use_sigmoid else 'softmax')


def require_activation(loss: nn.Module, activation: str) -> None:
    """Refuse a loss that is not known to apply ``activation``."""
    if activation_of(loss) != activation:
        raise ConfigError(f'its {type_name(loss)} does not apply a {activation}.')
