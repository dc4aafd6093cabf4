"""Runs of two tasks on one trunk, under DDP or OmniFSDP."""

import pytest
import torch
from mmengine.dist import is_distributed
from mmengine.runner import CheckpointLoader
from mmengine.utils import digit_version

from tests.support.toy_tasks import MIXES, both_sets, headed, omni, two_sources
from tests.support.toys import loader, make_runner

needs_fsdp = pytest.mark.skipif(
    digit_version(torch.__version__)[:2] < (2, 9), reason='needs torch 2.9'
)
FSDP = dict(type='OmniFSDP', shard=['Trunk'])
DDP = dict(device_ids=None, broadcast_buffers=False, find_unused_parameters=True)


def demanding(wrapper, work_dir, mix='ratio', saver=(), loop=(), batch=2, **options):
    """With accumulation, clipping, groups, a scalar parameter and an unused head."""
    optim_wrapper = dict(
        optimizer=dict(type='AdamW', lr=0.01, weight_decay=0.1),
        paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.5))),
        accumulative_counts=2,
        clip_grad=dict(max_norm=0.1),
    )
    settings = dict(
        model=omni(headed(norm='none'), web=headed(3, norm='none')),
        optim_wrapper=optim_wrapper,
        param_scheduler=dict(type='LinearLR', by_epoch=False, end=6),
        work_dir=work_dir,
        **both_sets(),
    )
    if is_distributed():
        settings['cfg'] = dict(model_wrapper_cfg=dict(wrapper))
    cfg = two_sources(
        8, val_interval=4, mix=MIXES[mix] if isinstance(mix, str) else mix
    )
    cfg['sources']['web']['dataset']['size'] = 24
    saver = dict(type='OmniCheckpointHook', by_epoch=False, interval=4) | dict(saver)
    return make_runner(
        {**cfg, **dict(loop)},
        loader(24, batch_size=batch),
        checkpoint=saver,
        **{**settings, **options},
    )


def trained(*args, **options):
    (runner := demanding(*args, **options)).train()
    return runner


def stored(path):
    return CheckpointLoader.load_checkpoint(str(path), 'cpu')


def assert_same(first, second, atol=0):
    """The weights and the optimizer's state of two checkpoints."""
    parts = (
        (one['state_dict'], one['optimizer']['state'])
        for one in map(stored, (first, second))
    )
    torch.testing.assert_close(*parts, rtol=0, atol=atol)
