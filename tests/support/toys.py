"""A tiny dataset and model that record what a real Runner does with them."""

import itertools
import os
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import BaseModel
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import DATASETS, METRICS, MODELS, DefaultScope
from mmengine.runner import Runner
from mmengine.visualization import Visualizer
from torch import nn
from torch.utils.data import IterableDataset

import mmext_omni
from mmext_omni.compat.config import formatter_home

# Formatting its config with yapf would be most of a short run's time.
formatter = formatter_home()
real_format_code = formatter.FormatCode
formatter.FormatCode = lambda text, **options: (text, False)
ROOT = Path(__file__).resolve().parents[2]
needs_gpu = pytest.mark.gpu
needs_cpu_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, 'GradScaler'), reason='needs a scaler for the CPU'
)
_serial = itertools.count()
FIXTURES = ROOT / 'tests/fixtures'


def sample(origin, row, noisy):
    noise = random.random() + np.random.rand() + torch.rand(()).item() if noisy else 0.0
    inputs = torch.tensor([row / 10, (row % 3) - 1.0, len(origin) / 4]) + noise / 10
    return dict(inputs=inputs, rows=row, origins=origin, noise=noise, pids=os.getpid())


@DATASETS.register_module()
class Rows:
    """Each sample tells its row, its dataset, its random draws and its process."""

    def __init__(self, size, origin='main', noisy=True, broken=(), shift=0):
        self.size, self.origin, self.noisy = size, origin, noisy
        self.broken, self.shift = broken, shift
        self.metainfo = dict(origin=origin)
        self.loads = 0

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        if row >= self.size:
            raise IndexError(row)
        if row in self.broken:
            raise OSError(f'cannot decode {row}.jpg')
        self.loads += 1
        return sample(self.origin, int(row) + self.shift, self.noisy)


@DATASETS.register_module()
class Stream(IterableDataset):
    """Rows without a length, sliced by `worker_shard`."""

    def __init__(self, size, origin='stream'):
        self.size, self.origin, self.epoch = size, origin, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        index, count = mmext_omni.worker_shard()
        for row in range(index, self.size, count):
            yield sample(self.origin, 100 * self.epoch + row, noisy=True)


class Seen(NamedTuple):
    source: object
    origins: list
    rows: list
    noise: list


@MODELS.register_module()
class Net(BaseModel):
    def __init__(self, dropout=0.0, norm=False, heads=('main',)):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh()
        )
        self.dropout = nn.Dropout(dropout)
        self.heads = nn.ModuleDict({name: nn.Linear(8, 1) for name in heads})
        self.seen, self.pids, self.extras = [], [], []

    def init_weights(self):
        nn.init.normal_(self.trunk[0].weight)

    def forward(self, inputs, rows, origins, noise, pids, mode='tensor', **extras):
        source = mmext_omni.current_source()
        head = self.heads[source if source in self.heads else 'main']
        features = self.dropout(self.trunk(inputs))
        errors = (head(features)[:, 0] - rows % 2) ** 2
        if mode == 'tensor':
            return features
        if mode == 'predict':
            pairs = zip(rows.tolist(), errors.tolist())
            return [dict(row=row, error=error, source=source) for row, error in pairs]
        if self.training:
            self.seen.append(Seen(source, list(origins), rows.tolist(), noise.tolist()))
            self.pids.append(int(pids[0]))
            self.extras.append(extras)
        return dict(loss=errors.mean())


@MODELS.register_module()
class ManyBatchNet(Net):
    """Takes a tuple or a dict of batches, as written for a multi-loader loop."""

    def train_step(self, data, optim_wrapper):
        self.given = type(data), list(data) if isinstance(data, dict) else len(data)
        batches = data.values() if isinstance(data, dict) else data
        with optim_wrapper.optim_context(self):
            loss = sum(self(**batch, mode='loss')['loss'] for batch in batches)
        optim_wrapper.update_params(loss)
        return dict(loss=loss)

    def forward(self, *batches, mode='tensor', **named):
        # DDP's wrapper calls `forward` itself, and not `train_step`.
        if 'inputs' in named:
            return super().forward(mode=mode, **named)
        forward = super().forward
        batches = batches or named.values()
        return dict(loss=sum(forward(**batch, mode=mode)['loss'] for batch in batches))


@METRICS.register_module()
class MeanError(BaseMetric):
    default_prefix = ''

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        error = sum(result['error'] for result in results) / len(results)
        return dict(error=error, count=len(results))


class CpuAmp(AmpOptimWrapper):
    def __init__(self, **options):  # only the constructor insists on a GPU
        OptimWrapper.__init__(self, **options)
        self.loss_scaler = torch.amp.GradScaler('cpu')
        self._scale_update_param, self.cast_dtype = None, torch.bfloat16


class Do(Hook):
    """A hook made of functions: `Do(after_train_iter=lambda runner: ...)`."""

    def __init__(self, priority='NORMAL', with_args=False, **actions):
        self.priority = priority
        for stage, action in actions.items():
            plain = lambda runner, _action=action, **kwargs: _action(runner)  # noqa: E731
            setattr(self, stage, action if with_args else plain)


def at_iter(iteration, action, stage='after_train_iter'):
    return Do(**{stage: lambda runner: runner.iter == iteration and action(runner)})


def source(size, origin, **options):
    keys = {'noisy', 'broken', 'shift'} & set(options)
    dataset = dict(type='Rows', size=size, origin=origin)
    return dict(dataset=dict(dataset, **{k: options.pop(k) for k in keys}), **options)


def loader(size=10, origin='main', shuffle=True, **options):
    defaults = dict(
        batch_size=2,
        sampler=dict(type='DefaultSampler', shuffle=shuffle),
        collate_fn=dict(type='default_collate'),
    )
    return {**defaults, **source(size, origin, **options)}


def by_epoch(max_epochs=2, **options):
    return dict(type='OmniEpochTrainLoop', max_epochs=max_epochs, **options)


def by_iter(max_iters=10, **options):
    return dict(type='OmniIterTrainLoop', max_iters=max_iters, **options)


def validation(size=5, val_cfg=None, **options):
    return dict(
        val_cfg=val_cfg or {},
        val_dataloader=loader(size, 'val', shuffle=False, noisy=False, **options),
        val_evaluator=dict(type='MeanError'),
    )


def sgd(**options):
    return dict(optimizer=dict(type='SGD', lr=0.05, momentum=0.9), **options)


#: A step that torch 2.1 can compile, which one with momentum is not.
PLAIN_SGD = dict(optimizer=dict(type='SGD', lr=0.05))


def make_runner(train_cfg, main=None, hooks=(), checkpoint=None, seed=0, **options):
    """A real Runner. In a process group it trains under DDP."""
    name = f'run{os.getpid()}_{next(_serial)}'
    training = train_cfg is not None
    settings = dict(
        model=dict(type='Net'),
        work_dir=name,
        experiment_name=name,
        train_cfg=train_cfg,
        train_dataloader=(loader() if main is None else main) if training else None,
        optim_wrapper=sgd() if training else None,
        custom_hooks=list(hooks),
        randomness=dict(seed=seed),
    )
    default_hooks = dict(checkpoint=checkpoint, **options.pop('default_hooks', {}))
    find_unused = options.pop('find_unused_parameters', False)
    if dist.is_initialized():
        wrapper = dict(
            device_ids=None, broadcast_buffers=False, find_unused_parameters=find_unused
        )
        settings.update(launcher='pytorch', cfg=dict(model_wrapper_cfg=wrapper))
    return Runner(**{**settings, 'default_hooks': default_hooks, **options})


def train(*args, **kwargs):
    runner = make_runner(*args, **kwargs)
    runner.train()
    return runner


def net(runner):
    return getattr(runner.model, 'module', runner.model)


def seen(runner, source=...):
    return [step for step in net(runner).seen if source in (..., step.source)]


def rows(runner, source=...):
    return [row for step in seen(runner, source) for row in step.rows]


def order(runner):
    return [step.source for step in seen(runner)]


def weights(runner):
    return {key: value.tolist() for key, value in net(runner).state_dict().items()}


def log_of(runner):
    return '' if runner.rank else Path(runner.logger.log_file).read_text()


def logged(runner, key):
    return runner.message_hub.get_scalar(f'train/{key}').data[0].tolist()


def forget_runners():
    """mmengine keeps every Runner's logger, with its open file, for ever."""
    for logger in MMLogger._instance_dict.values():
        for handler in logger.handlers:
            handler.close()
    MMLogger._instance_dict.clear()
    MessageHub._instance_dict.clear()
    DefaultScope._instance_dict.clear()
    for kind in (Visualizer, *Visualizer.__subclasses__()):
        kind._instance_dict.clear()
