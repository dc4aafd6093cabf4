"""What the soak's config adds to the demo: every kind of state, and ways to fail."""

import multiprocessing
import time

from mmengine.hooks import Hook
from mmengine.registry import DATASETS, HOOKS, TRANSFORMS
from torch.utils.data import IterableDataset, get_worker_info

from mmext_omni import worker_shard
from mmext_omni.demo import MNISTDataset

#: The iteration that a rank has begun last, and whether loading is to hang.
PROGRESS, HANGS = multiprocessing.RawValue('i'), multiprocessing.RawValue('b')


@DATASETS.register_module()
class UnevenStream(IterableDataset):
    """Each rank's passes have another length."""

    def __init__(self, pipeline):
        self.digits, self.done = MNISTDataset(pipeline=pipeline), 0

    def __iter__(self):
        index, count = worker_shard()
        for row in range(index, 4000, 50 * count + 21 * index)[self.done :]:
            self.done += 1
            yield self.digits[row]
        self.done = 0

    def state_dict(self):
        return self.done

    def load_state_dict(self, state):
        self.done = state


@TRANSFORMS.register_module()
class Unreliable:
    """Fails on some rows, and hangs in a worker when it is told to."""

    def __call__(self, results):
        while HANGS.value and get_worker_info():
            time.sleep(1)
        if results['sample_idx'] % 97 == 0:
            raise OSError('a broken file')
        return results


@HOOKS.register_module()
class Tally(Hook):
    """Sums the labels that its rank has seen."""

    total = 0

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        PROGRESS.value = runner.iter

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.total += int(data_batch['labels'].sum())

    def state_dict(self):
        return self.total

    def load_state_dict(self, state):
        self.total = state
