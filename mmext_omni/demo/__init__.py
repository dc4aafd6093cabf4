"""The demo's datasets, models and metrics. Needs the ``demo`` extra."""

from .datasets import DigitsDataset, MNISTDataset
from .metrics import DigitAccuracy, NearestNeighbourAccuracy
from .models import DigitClassifier, DigitEmbedder
from .transforms import PackDigit, RandomShift

__all__ = [
    'DigitAccuracy',
    'DigitClassifier',
    'DigitEmbedder',
    'DigitsDataset',
    'MNISTDataset',
    'NearestNeighbourAccuracy',
    'PackDigit',
    'RandomShift',
]
