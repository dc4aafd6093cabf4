"""On one GPU: mmpretrain's ResNet-50 against the stock loop, and a save's wait."""

import sys

import torch
from harness import interleave, ratio_row
from large import stall
from mmengine.hub import get_config
from workloads import FILES, clocked, loader

CONFIG = 'mmpretrain::resnet/resnet50_8xb32_in1k.py'
BATCH, WORKERS, STEPS, WARM_UP = 128, 12, 120, 40


def samples_per_second(jpegs, sources=0, prefetch=False):
    """In our loop on that many ``sources``; with none, in the stock loop."""
    cfg = get_config(CONFIG)
    paths = [f'{jpegs}/{row % FILES}.jpg' for row in range(BATCH * STEPS)]
    with open('rows.txt', 'w') as file:
        file.writelines(f'{path} {row % 1000}\n' for row, path in enumerate(paths))
    pipeline = cfg.train_dataloader.dataset.pipeline
    dataset = dict(type='CustomDataset', ann_file='rows.txt', pipeline=pipeline)
    loop = dict(by_epoch=False, max_iters=STEPS)
    if sources:
        loop = dict(
            type='OmniIterTrainLoop',
            max_iters=STEPS,
            sources=[dict(dataset=dataset)] * (sources - 1),
            mix=dict(type='WeightedMix'),
            device_prefetch=prefetch,
        )
    clock = clocked(
        loop,
        dict(loader(dataset, BATCH, WORKERS), pin_memory=True),
        model=dict(cfg.model, data_preprocessor=cfg.data_preprocessor),
        optim_wrapper=dict(cfg.optim_wrapper, type='AmpOptimWrapper'),
        env_cfg=dict(cudnn_benchmark=True, mp_cfg=dict(mp_start_method='fork')),
        default_scope='mmpretrain',
    )
    return BATCH / clock.per_iteration(WARM_UP)


def run(rounds, jpegs):
    if not torch.cuda.is_available():
        sys.exit('Nothing was measured, since torch finds no GPU.')
    # A forked process cannot use CUDA once its parent has asked for it.
    rates = interleave(
        rounds,
        'spawn',
        stock=(samples_per_second, jpegs),
        ours=(samples_per_second, jpegs, 4),
        prefetched=(samples_per_second, jpegs, 4, True),
    )
    for work, name in [
        ('samples per second, ResNet-50 under AMP, 4 sources', 'ours'),
        ('the same, with `device_prefetch`', 'prefetched'),
    ]:
        against = 'the stock loop on one'
        yield ratio_row(work, against, rates[name], rates['stock'], 'a second')

    waits = interleave(
        min(rounds, 3), 'spawn', ours=(stall, None, True), theirs=(stall, None, False)
    )
    work = 'wait for a checkpoint of 1 GB, `background=True`'
    yield ratio_row(work, 'a blocking save', *waits.values(), 's', at_most=0.3)
