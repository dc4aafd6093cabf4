"""Which rows of a dataset a pass holds, and in what order."""

from .base import SeekableSampler
from .m_per_class import MPerClassSampler
from .omni import OmniSampler

__all__ = ['MPerClassSampler', 'OmniSampler', 'SeekableSampler']
