"""The loops, which connect the rest of the package to the Runner."""

from .evaluate import OmniTestLoop, OmniValLoop
from .train import OmniEpochTrainLoop, OmniIterTrainLoop

__all__ = ['OmniEpochTrainLoop', 'OmniIterTrainLoop', 'OmniTestLoop', 'OmniValLoop']
