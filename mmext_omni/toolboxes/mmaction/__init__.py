"""The tables of mmaction2."""

from ..registry import Toolbox
from . import datasets, metrics

TOOLBOX = Toolbox(
    'mmaction',
    is_stock=True,
    datasets=datasets.FORMATS,
    metrics=metrics.RULES,
)
