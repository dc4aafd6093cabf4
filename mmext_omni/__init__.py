"""Several datasets and tasks, exact resume and schedule preview for mmengine.

Importing the package registers its loops, hooks, models, samplers and loaders.
"""

from .automix import AutoMix
from .checkpointing.checkpoint_hook import OmniCheckpointHook
from .compat.checkpoints import register_restricted_loaders
from .evaluation.eval_hook import OmniEvalHook
from .evaluation.history_hook import eval_history
from .fsdp import OmniFSDP
from .loading.builder import build_dataloader
from .loading.prefetch import DevicePrefetcher
from .loading.worker_shard import worker_shard
from .loops import OmniEpochTrainLoop, OmniIterTrainLoop, OmniTestLoop, OmniValLoop
from .loops.stock_loops import watch_for_stock_loops
from .mixing import MIXES, JointMix, Mix, RatioMix, WeightedMix
from .partial_labels import register_partial_labels
from .predict import OmniPredictor
from .preview import DryLRLoop, preview_schedule
from .samplers import MPerClassSampler, OmniSampler
from .state.shards import register_folder_loader
from .tasks import OmniModel
from .utils.context import current_source
from .utils.errors import CheckpointError, ConfigError, SampleError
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
    'OmniPredictor',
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
register_partial_labels()
watch_for_stock_loops()
