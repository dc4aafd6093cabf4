"""Toy models that are made of configured parts, as the toolboxes' are."""

import torch
from mmengine.model import BaseModel, BaseModule
from mmengine.registry import MODELS
from torch import nn
from torch.utils.checkpoint import checkpoint

import mmext_omni
from tests.support.toys import Seen, by_iter, loader, source, validation


@MODELS.register_module()
class Trunk(BaseModule):
    def __init__(
        self,
        width=8,
        gain=1,
        norm='BN',
        with_cp=False,
        frozen=False,
        norm_eval=False,
        init_cfg=None,
    ):
        super().__init__(init_cfg)
        self.gain, self.with_cp, self.frozen = gain, with_cp, frozen
        self.norm_eval = norm_eval
        self.linear = nn.Linear(3, width)
        kinds = dict(BN=nn.BatchNorm1d, SyncBN=nn.SyncBatchNorm, none=nn.Identity)
        self.norm = kinds[norm](width)

    def train(self, mode=True):
        if self.frozen:
            self.linear.requires_grad_(False)
        super().train(mode)
        self.norm.train(mode and not self.norm_eval)
        return self

    def forward(self, inputs):
        features = self.linear(inputs) * self.gain
        if self.with_cp:
            is_reentrant = self.with_cp == 'reentrant'  # as in the toolboxes
            return checkpoint(self.norm, features, use_reentrant=is_reentrant).tanh()
        return self.norm(features).tanh()


@MODELS.register_module()
class Headed(BaseModel):
    """Learns `rows % classes`. `factors` scales the loss of some sources."""

    def __init__(self, backbone, classes=2, factors=None, **options):
        super().__init__(**options)
        self.backbone = MODELS.build(backbone)
        width = self.backbone.linear.out_features
        self.head = nn.Linear(width, classes)
        self.scale = nn.Parameter(torch.ones(()))
        self.factors, self.seen = factors or {}, []

    def forward(self, inputs, rows, origins, noise, pids, mode='tensor', **_):
        name = mmext_omni.current_source()
        scores = self.head(self.backbone(inputs)) * self.scale
        labels = rows % self.head.out_features
        errors = nn.functional.cross_entropy(scores, labels, reduction='none')
        if mode == 'predict':
            return [dict(error=error) for error in errors.tolist()]
        if self.training:
            self.seen.append(Seen(name, list(origins), rows.tolist(), noise.tolist()))
        return dict(loss=errors.mean() * self.factors.get(name, 1))


def headed(classes=2, factors=None, init_cfg=None, **trunk):
    backbone = dict(type='Trunk', **trunk)
    options = dict(classes=classes, factors=factors, init_cfg=init_cfg)
    return dict(type='Headed', backbone=backbone, **options)


def omni(main=None, **options):
    tasks = dict(main=main or headed(), web=options.pop('web', None) or headed(3))
    return {**dict(type='OmniModel', tasks=tasks, shared=['backbone']), **options}


def two_sources(iterations=4, web=(), **options):
    """Of a size that leaves BatchNorm no batch of one."""
    return by_iter(
        iterations, sources=dict(web=source(8, 'webweb', **dict(web))), **options
    )


def both_sets(**options):
    web = dict(dataloader=source(7, 'webweb', noisy=False))
    return validation(
        val_cfg=dict(type='OmniValLoop', sources=dict(web=web), **options)
    )


MIXES = dict(
    ratio=dict(type='RatioMix', ratio=[2, 1]),
    weighted=dict(type='WeightedMix', hold=1),
    sum=dict(type='JointMix', combine='sum'),
)
RUN = dict(
    custom_imports=dict(imports=['mmext_omni', 'tests.support.toy_tasks']),
    randomness=dict(seed=0),
    train_dataloader=loader(),
    optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.05)),
    default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False)),
)
