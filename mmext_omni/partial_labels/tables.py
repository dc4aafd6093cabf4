"""The rule of each head that is known, and the search of a model for its heads."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ..compat.ancestry import ancestors
from ..toolboxes.registry import ClassName, qualified_name
from ..utils.errors import ConfigError, check_choice
from .assigners import AssignedByScore, AssignedInBatches
from .classification import BatchAugments, MultiLabel, SingleLabel
from .detection import (
    ClassScores,
    JoinedLevels,
    Objectness,
    ObjectnessByLevel,
    RoIScores,
)
from .masks import MaskHead, MaskPadding
from .proposals import Proposals
from .rules import LOSSES, HeadRule, StockLoss
from .segmentation import PixelScores, SegmentQueries

_BY_IMAGE = ClassScores(image_by_image=True)
#: A rule serves the subclasses too, unless they override a method of the loss.
RULES: dict[str, HeadRule] = {
    'mmdet.SingleStageDetector': StockLoss(),
    'mmdet.TwoStageDetector': StockLoss(),
    'mmdet.DetectionTransformer': StockLoss(),
    'mmdet.StandardRoIHead': StockLoss(),
    'mmdet.CascadeRoIHead': StockLoss(),
    'mmdet.DetDataPreprocessor': MaskPadding(),
    'mmdet.AnchorHead': _BY_IMAGE,
    'mmdet.ATSSHead': _BY_IMAGE,
    'mmdet.GFLHead': _BY_IMAGE,
    'mmdet.RTMDetHead': AssignedByScore(),
    'mmdet.DETRHead': AssignedByScore(),
    'mmdet.DINOHead': AssignedByScore(),
    'mmdet.FCOSHead': JoinedLevels(),
    'mmdet.YOLOXHead': Objectness(),
    'mmdet.RPNHead': Proposals(),
    'mmdet.BBoxHead': RoIScores(),
    'mmdet.FCNMaskHead': MaskHead(),
    'mmyolo.YOLOv5Head': ObjectnessByLevel(),
    'mmyolo.YOLOv8Head': AssignedInBatches(),
    'mmseg.EncoderDecoder': StockLoss(),
    'mmseg.BaseDecodeHead': PixelScores(),
    'mmseg.BaseCascadeDecodeHead': PixelScores(),
    'mmseg.DDRHead': PixelScores(),
    'mmseg.Mask2FormerHead': SegmentQueries(),
    'mmpretrain.ImageClassifier': StockLoss(),
    'mmpretrain.ClsDataPreprocessor': BatchAugments(),
    'mmpretrain.ClsHead': SingleLabel(),
    'mmpretrain.MultiLabelClsHead': MultiLabel(),
}


def register_head(head: ClassName, rule: HeadRule) -> None:
    """Say how a head, or a model with a loss of its own, trains on partial labels.

    Args:
        head: Its class, or its top package and its name, as in ``'mmdet.FoveaHead'``.
        rule: ``ClassScores``, ``PixelScores``, ``StockLoss``, or a rule of your own.
    """
    if not isinstance(rule, HeadRule):
        raise ConfigError(f'the rule is {rule!r}. Give one such as ClassScores().')
    RULES[qualified_name(head)] = rule


def register_loss(loss: ClassName, activation: str) -> None:
    """Say that a loss takes logits, so that the rules may change them.

    Args:
        loss: The class that defines its ``forward``, or its top package and its name.
        activation: What it applies to the logits: ``'sigmoid'`` or ``'softmax'``.
    """
    check_choice('activation', activation, ('sigmoid', 'softmax'))
    LOSSES[qualified_name(loss)] = activation


class Head(NamedTuple):
    """A module that has a part in the loss, and its rule; ``None`` if none is known."""

    path: str
    module: nn.Module
    rule: HeadRule | None


def heads_of(model: nn.Module) -> Iterator[Head]:
    """Yield the model itself, and each module that has a rule or computes a loss."""
    for path, module in model.named_modules():
        if any(map(_is_loss, path.split('.'))):
            continue  # a loss, which its head's rule checks
        rule = _rule_of(type(module))
        has_loss = any(_is_loss(name) for name, _ in module.named_children())
        if (
            rule
            or not path
            or has_loss
            or any(map(_defines_loss, type(module).__mro__))
        ):
            yield Head(path, module, rule)


def _rule_of(kind: type) -> HeadRule | None:
    for base, name in zip(kind.__mro__, ancestors(kind)):
        if name in RULES:
            return RULES[name]
        if _defines_loss(base):
            break
    return None


def _defines_loss(kind: type) -> bool:
    methods = (name for name, value in vars(kind).items() if inspect.isfunction(value))
    return any(_is_loss(name) and name != 'parse_losses' for name in methods)


def _is_loss(name: str) -> bool:
    return any(word in ('loss', 'losses') for word in name.split('_'))
