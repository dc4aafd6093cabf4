"""Several datasets and tasks, exact resume and schedule preview for mmengine.

Importing the package registers its loops, hooks, models, samplers and loaders.
"""

from .checkpointing.shard_loading import register_folder_loader
from .compat.checkpoints import register_restricted_loaders
from .context import current_source
from .errors import CheckpointError, ConfigError, SampleError
from .hooks import OmniCheckpointHook, OmniEvalHook
from .hooks.history import eval_history
from .loading.builder import build_dataloader
from .loading.prefetch import DevicePrefetcher
from .loading.worker_ranks import worker_shard
from .loops import OmniEpochTrainLoop, OmniIterTrainLoop, OmniTestLoop, OmniValLoop
from .loops.stock_loops import watch_for_stock_loops
from .mixing import MIXES, AutoMix, JointMix, Mix, RatioMix, WeightedMix
from .models import OmniFSDP, OmniModel
from .preview import DryLRLoop, preview_schedule
from .samplers import MPerClassSampler, OmniSampler
from .version import __version__

__all__ = [
    'MIXES',
    'AutoMix',
    'CheckpointError',
    'ConfigError',
    'DevicePrefetcher',
    'DryLRLoop',
    'JointMix',
    'MPerClassSampler',
    'Mix',
    'OmniCheckpointHook',
    'OmniEpochTrainLoop',
    'OmniEvalHook',
    'OmniFSDP',
    'OmniIterTrainLoop',
    'OmniModel',
    'OmniSampler',
    'OmniTestLoop',
    'OmniValLoop',
    'RatioMix',
    'SampleError',
    'WeightedMix',
    '__version__',
    'build_dataloader',
    'current_source',
    'eval_history',
    'preview_schedule',
    'worker_shard',
]

register_restricted_loaders()
register_folder_loader()
watch_for_stock_loops()
