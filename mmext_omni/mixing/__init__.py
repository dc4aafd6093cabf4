"""Mixes choose the sources of an iteration, and how their batches make a step."""

from .base import MIXES, Mix, RunShape, SourceShape
from .joint import JointMix
from .ratio import RatioMix
from .weighted import WeightedMix

__all__ = [
    'MIXES',
    'JointMix',
    'Mix',
    'RatioMix',
    'RunShape',
    'SourceShape',
    'WeightedMix',
]
