"""Trains on datasets that label different classes, as if each had full labels.

One rule serves every head: the loss is that of what the source could have seen. The
toolbox's own loss is applied to the prediction as the source's classes would show it,
so the model, its checkpoints and its export stay stock.

``gaps.py`` finds what each source lacks, and ``tables.py`` the rule of each head.
``rules.py`` says what a rule is. The files named after tasks hold the rules.
"""

from .detection import ClassScores
from .plugin import register_partial_labels
from .rules import HeadRule, StockLoss
from .segmentation import PixelScores
from .tables import register_head, register_loss

__all__ = [
    'ClassScores',
    'HeadRule',
    'PixelScores',
    'StockLoss',
    'register_head',
    'register_loss',
    'register_partial_labels',
]
