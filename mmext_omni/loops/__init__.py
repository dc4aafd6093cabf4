"""The loops, which connect the rest of the package to the Runner."""

from .dry import DryLRLoop
from .evaluate import OmniTestLoop, OmniValLoop
from .train import OmniEpochTrainLoop, OmniIterTrainLoop

__all__ = [
    'DryLRLoop',
    'OmniEpochTrainLoop',
    'OmniIterTrainLoop',
    'OmniTestLoop',
    'OmniValLoop',
]
