"""The data, the model and the Runner that all benchmarks share."""

import time
from pathlib import Path

import mmcv
import numpy as np
import torch
from mmcv.transforms import (
    CenterCrop,
    Compose,
    LoadImageFromFile,
    RandomFlip,
    RandomResize,
)
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

from mmext_omni.utils.hashing import hash_at
from mmext_omni.utils.seeding import seed_host

FILES = 64


def write_jpegs(folder):
    """Crops of scikit-learn's two photographs, in ImageNet's usual size."""
    from sklearn.datasets import load_sample_images  # too large to weigh with the rest

    photos, rng = load_sample_images().images, np.random.default_rng(0)
    for number in range(FILES):
        top, left = rng.integers(52), rng.integers(140)
        crop = photos[number % 2][top : top + 375, left : left + 500, ::-1]
        mmcv.imwrite(crop, str(Path(folder, f'{number}.jpg')))


class Jpegs:
    """Each sample costs ``cost`` images, as a mosaic does, and holds the last."""

    def __init__(self, folder, size, cost=1):
        self.folder, self.size, self.cost = folder, size, cost
        self.pipeline = Compose(
            [
                LoadImageFromFile(),
                RandomResize((320, 256), ratio_range=(1.0, 1.3)),
                CenterCrop(224),
                RandomFlip(0.5),
            ]
        )

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        for number in range(row, row + self.cost):
            path = f'{self.folder}/{number % FILES}.jpg'
            image = self.pipeline(dict(img_path=path))['img']
        return dict(inputs=torch.from_numpy(np.ascontiguousarray(image)))


class Trivial:
    """Costs nothing to load. If ``seeded``, it seeds each sample as the loops do."""

    def __init__(self, size, seeded=False):
        self.size, self.seeded, self.sample = size, seeded, torch.zeros(4)

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        if self.seeded:
            seed_host(hash_at(0, row))
        return dict(inputs=self.sample)


class Tiny(BaseModel):
    """Reads four values of a sample. ``pause`` stands for the time that a GPU takes."""

    def __init__(self, pause=0.0):
        super().__init__()
        self.linear, self.pause = torch.nn.Linear(4, 1), pause

    def forward(self, inputs, mode):
        if self.pause:
            time.sleep(self.pause)
        return dict(loss=self.linear(inputs.flatten(1)[:, :4].float() / 255).mean())


class Idle(Tiny):
    """Does not even look at a batch."""

    def train_step(self, data, optim_wrapper):
        return {}


class Clock(Hook):
    """Notes when each iteration begins and ends."""

    def __init__(self):
        self.begins, self.ends, self.cpu = [], [], []

    def before_train(self, runner):
        self.start = time.perf_counter()

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.begins.append(time.perf_counter())

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.ends.append(time.perf_counter())
        self.cpu.append(time.process_time())

    def per_iteration(self, warm_up):
        return (self.ends[-1] - self.ends[warm_up - 1]) / (len(self.ends) - warm_up)

    def cpu_per_iteration(self, warm_up):
        """The trainer's own, in all its threads."""
        return (self.cpu[-1] - self.cpu[warm_up - 1]) / (len(self.cpu) - warm_up)


def loader(dataset, batch_size, workers=0, sampler='DefaultSampler', collate='default'):
    return dict(
        dataset=dataset,
        batch_size=batch_size,
        sampler=dict(type=sampler),
        collate_fn=dict(type=f'{collate}_collate'),
        num_workers=workers,
        persistent_workers=workers > 0,
    )


def weighted(datasets, iterations, **mix):
    """The ``train_cfg`` that mixes in all of ``datasets`` but the first."""
    return dict(
        type='OmniIterTrainLoop',
        max_iters=iterations,
        sources=[dict(dataset=dataset) for dataset in datasets[1:]],
        mix=dict(type='WeightedMix', **mix),
    )


def make_runner(
    train_cfg, dataloader, *hooks, pause=0.0, log_every=50, checkpoint=None, **options
):
    torch.set_num_threads(1)
    options.setdefault('optim_wrapper', dict(optimizer=dict(type='SGD', lr=0.01)))
    return Runner(
        train_cfg=train_cfg,
        train_dataloader=dataloader,
        default_hooks=dict(
            checkpoint=checkpoint, logger=dict(type='LoggerHook', interval=log_every)
        ),
        custom_hooks=list(hooks),
        randomness=dict(seed=0),
        **{'model': Tiny(pause), 'work_dir': '.', **options},
    )


def on_one_source(dataloader, iterations, ours, **options):
    """The clock of an idle model, in our iteration loop or in the stock one."""
    loop = dict(type='OmniIterTrainLoop') if ours else dict(by_epoch=False)
    return clocked(
        dict(loop, max_iters=iterations), dataloader, model=Idle(), **options
    )


def clocked(*args, **options):
    clock = Clock()
    make_runner(*args, clock, **options).train()
    return clock
