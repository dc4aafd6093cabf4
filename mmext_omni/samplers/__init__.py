"""Samplers, which choose the rows of a pass and their order."""

from .base import SeekableSampler
from .m_per_class import MPerClassSampler
from .omni import OmniSampler

__all__ = ['MPerClassSampler', 'OmniSampler', 'SeekableSampler']
