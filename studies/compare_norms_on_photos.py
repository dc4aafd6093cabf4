"""Measure whose BatchNorm statistics to keep, with mmseg on CamVid's street scenes.

Main is every second training image. The other source is the rest, as it is or darkened.
The folder has `train` and `val`, each with `img/*.jpg` and `mask/*.png` at 256 by 192.
"""

import argparse
import contextlib
import io
import multiprocessing
import statistics
import tempfile

import torch
from mmengine.config import Config
from mmengine.registry import TRANSFORMS
from mmengine.runner import Runner

import mmext_omni

CLASSES = (
    *('sky', 'building', 'pole', 'road', 'pavement', 'tree', 'sign', 'fence'),
    *('car', 'pedestrian', 'bicyclist'),
)
LOOKS = {'alike': 1, 'darkened': 0.25}
WAYS = ("`norm_statistics='all'`", 'the default', '`separate_norm`')
STEPS, TRAINING_IMAGES, SIZE = 300, 367, (128, 96)
NORM = dict(type='BN')
MODEL = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(
        type='SegDataPreProcessor',
        mean=[110] * 3,
        std=[70] * 3,
        size=SIZE[::-1],
        seg_pad_val=11,
    ),
    backbone=dict(
        type='ResNet',
        depth=18,
        stem_channels=16,
        base_channels=16,
        strides=(1, 2, 2, 1),
        dilations=(1, 1, 1, 2),
        norm_cfg=NORM,
    ),
    decode_head=dict(
        type='FCNHead',
        in_channels=128,
        channels=32,
        num_convs=1,
        concat_input=False,
        num_classes=len(CLASSES),
        ignore_index=11,
        norm_cfg=NORM,
    ),
    test_cfg=dict(mode='whole'),
)


@TRANSFORMS.register_module()
class Darken:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, results):
        return dict(results, img=(results['img'] * self.factor).astype('uint8'))


def loader(folder, split, factor, indices=None):
    steps = [dict(type='LoadAnnotations'), dict(type='Resize', scale=SIZE)]
    if split == 'train':
        steps.append(dict(type='RandomFlip', prob=0.5))
    else:
        steps.reverse()  # masks are scored at their own size
    dataset = dict(
        type='BaseSegDataset',
        data_root=f'{folder}/{split}',
        data_prefix=dict(img_path='img', seg_map_path='mask'),
        metainfo=dict(classes=CLASSES, palette=[[0, 0, 0]] * len(CLASSES)),
        ignore_index=11,
        indices=indices,
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='Darken', factor=factor),
            *steps,
            dict(type='PackSegInputs'),
        ],
    )
    kind = 'InfiniteSampler' if split == 'train' else 'DefaultSampler'
    return dict(
        dataset=dataset, batch_size=4, sampler=dict(type=kind, shuffle=split == 'train')
    )


def run(folder, factor, way, seed):
    """The mIoU on the validation images, in main's look and in the other source's."""
    torch.set_num_threads(1)
    halves = [list(range(first, TRAINING_IMAGES, 2)) for first in (0, 1)]
    separate = dict(type='OmniModel', tasks=dict(main=MODEL), separate_norm=['other'])
    cfg = Config(
        dict(
            default_scope='mmseg',
            model=separate if way == WAYS[2] else MODEL,
            train_dataloader=loader(folder, 'train', 1, halves[0]),
            train_cfg=dict(
                type='OmniIterTrainLoop',
                max_iters=STEPS,
                val_interval=STEPS,
                sources=dict(other=loader(folder, 'train', factor, halves[1])),
                mix=dict(type='WeightedMix', order='even'),
                norm_statistics='all' if way == WAYS[0] else None,
            ),
            optim_wrapper=dict(optimizer=dict(type='AdamW', lr=3e-3)),
            param_scheduler=dict(type='CosineAnnealingLR', by_epoch=False),
            val_dataloader=loader(folder, 'val', 1),
            val_cfg=dict(
                type='OmniValLoop',
                sources=dict(other=dict(dataloader=loader(folder, 'val', factor))),
            ),
            val_evaluator=dict(type='IoUMetric', ignore_index=11),
            default_hooks=dict(checkpoint=None),
            randomness=dict(seed=seed),
        )
    )
    with (
        tempfile.TemporaryDirectory() as cfg.work_dir,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        (runner := Runner.from_cfg(cfg)).train()
    metrics = mmext_omni.eval_history(runner)[-1]['metrics']
    return metrics['mIoU'], metrics['other/mIoU']


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('folder')
    parser.add_argument('--seeds', type=int, default=3)
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    args = parser.parse_args()
    print("| other source | main's mIoU | the other's mIoU |\n|---|---|---|")
    with multiprocessing.Pool(args.jobs, maxtasksperchild=1) as pool:
        pending = {
            f'{look}, {way}': pool.starmap_async(
                run, [(args.folder, factor, way, seed) for seed in range(args.seeds)]
            )
            for look, factor in LOOKS.items()
            for way in WAYS
        }
        for title, results in pending.items():
            cells = (
                f'{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}'
                for scores in zip(*results.get())
            )
            print(f'| {title} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
