"""Multi-source training, exact resume and schedule preview for mmengine.

Importing the package registers its loops, hooks and samplers with mmengine.
"""

from .context import current_source
from .errors import CheckpointError, ConfigError, SampleError
from .loading.builder import build_dataloader
from .loading.prefetch import DevicePrefetcher
from .loading.workers import worker_shard
from .loops import OmniEpochTrainLoop, OmniIterTrainLoop
from .mixing import MIXES, JointMix, Mix, RatioMix, WeightedMix
from .samplers import MPerClassSampler, OmniSampler
from .version import __version__

__all__ = [
    'MIXES',
    'CheckpointError',
    'ConfigError',
    'DevicePrefetcher',
    'JointMix',
    'MPerClassSampler',
    'Mix',
    'OmniEpochTrainLoop',
    'OmniIterTrainLoop',
    'OmniSampler',
    'RatioMix',
    'SampleError',
    'WeightedMix',
    '__version__',
    'build_dataloader',
    'current_source',
    'worker_shard',
]
