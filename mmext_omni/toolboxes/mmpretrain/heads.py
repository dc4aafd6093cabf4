"""Where mmpretrain's heads keep a row for each class."""

from __future__ import annotations

from ..common.heads import ClassLayer

LAYERS = (
    ClassLayer(r'head\.(fc2?|norm_product|(conv|trans)_cls_head|(dist_)?head)'),
    ClassLayer(r'head\.(layers\.head(_dist)?|csra_heads\.\d+\.head)'),
    ClassLayer(r'head\.layers\.\d+\.fc|backbone\.classifier\.\d+'),
)
