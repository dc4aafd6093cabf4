"""A second task for compare_auto_mix.py: regress a random function, with SGD.

The target is not augmented, so a small one is memorised within a hundred steps.
"""

import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS
from torch import nn

SOURCES = ('similar', 'unrelated', 'negated', 'noise')


@DATASETS.register_module()
class Points:
    """Of one of `SOURCES`, or of the split `'train'`, `'val'` or `'test'`."""

    def __init__(self, kind, rows, seed):
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape):
            return torch.randn(*shape, generator=generator)

        def function():
            inner, outer = normal(8, 16) * 1.5 / 8**0.5, normal(16, 4) * 0.35
            return lambda inputs: (inputs @ inner).tanh() @ outer

        true, bias, other = function(), function(), function()
        kinds = ['train', 'val', 'test', *SOURCES]
        generator.manual_seed(10**6 * (1 + kinds.index(kind)) + seed)
        self.inputs = inputs = normal(rows, 8) + 0.3 * (kind == 'similar')
        self.labels = dict(
            train=true(inputs) + 0.1 * normal(rows, 4),
            similar=true(inputs) + 0.2 * bias(inputs) + 0.1 * normal(rows, 4),
            unrelated=other(inputs),
            negated=-true(inputs),
            noise=normal(rows, 4),
        ).get(kind, true(inputs))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        return dict(inputs=self.inputs[row], labels=self.labels[row])


@MODELS.register_module()
class Regressor(BaseModel):
    def __init__(self):
        super().__init__()
        hidden = nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
        self.trunk = nn.Sequential(*hidden, nn.Linear(64, 4))

    def forward(self, inputs, labels, mode):
        errors = (self.trunk(inputs) - labels) ** 2
        if mode == 'loss':
            return dict(loss=errors.mean())
        return [dict(error=error, label=label) for error, label in zip(errors, labels)]


@METRICS.register_module()
class ExplainedVariance(BaseMetric):
    default_prefix = ''

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        errors, labels = (torch.stack([r[key] for r in results]) for key in results[0])
        return dict(r2=100 * (1 - errors.mean() / labels.var(dim=0).mean()).item())


def regression_config(rows, seed, split):
    def loader(kind, rows, batch_size=20):
        return dict(
            dataset=dict(type='Points', kind=kind, rows=rows, seed=seed),
            batch_size=batch_size,
            sampler=dict(type='DefaultSampler'),
            collate_fn=dict(type='default_collate'),
        )

    sources = {kind: loader(kind, 4000) for kind in SOURCES}
    return Config(
        dict(
            model=dict(type='Regressor'),
            randomness=dict(seed=seed),
            train_dataloader=loader('train', rows),
            train_cfg=dict(type='OmniIterTrainLoop', max_iters=800, sources=sources),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.05, momentum=0.9)),
            param_scheduler=dict(type='CosineAnnealingLR', by_epoch=False),
            log_processor=dict(by_epoch=False),
            test_dataloader=loader(split, 1000, batch_size=1000),
            test_evaluator=dict(type='ExplainedVariance'),
            test_cfg=dict(),
        )
    )
