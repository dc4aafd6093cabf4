"""What the studies on a pretrained ResNet-18 share: their flags, runs and tables."""

import argparse
import contextlib
import io
import json
import multiprocessing
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.runner import Runner
from safetensors.torch import load_file

import mmext_omni

STREET = (
    *('sky', 'building', 'pole', 'road', 'pavement', 'tree', 'sign', 'fence'),
    *('car', 'pedestrian', 'bicyclist'),
)
VOID = len(STREET)


def parse_args(description, name, iterations, width):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('data', type=Path, metavar='DATA')
    parser.add_argument(
        'weights', help="ResNet-18's, as safetensors with torchvision's names"
    )
    parser.add_argument(
        '--out',
        type=Path,
        default=Path('work_dirs', name),
        help='keeps each result, so use another for other settings',
    )
    parser.add_argument('--iterations', type=int, default=iterations)
    parser.add_argument('--width', type=int, default=width, help='of the images')
    parser.add_argument('--seeds', type=int, nargs='+', default=[1, 2, 3])
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    args = parser.parse_args()
    args.out = args.out.resolve()
    (args.out / 'results').mkdir(parents=True, exist_ok=True)
    torch.save(load_file(args.weights), args.out / 'resnet18.pth')
    return args


def pretrained(args):
    return dict(type='Pretrained', checkpoint=str(args.out / 'resnet18.pth'))


def loader(args, dataset, pack, trains):
    """Return a dataloader's config. Training images are flipped at random."""
    scale = args.width, args.width * 3 // 4
    steps = [dict(type='LoadAnnotations'), dict(type='Resize', scale=scale)]
    # A set's truth is scored at its own size.
    steps = [*steps, dict(type='RandomFlip', prob=0.5)] if trains else steps[::-1]
    pipeline = [dict(type='LoadImageFromFile'), *steps, dict(type=pack)]
    kind = 'InfiniteSampler' if trains else 'DefaultSampler'
    return dict(
        dataset=dict(dataset, pipeline=pipeline, test_mode=not trains),
        batch_size=4,
        sampler=dict(type=kind, shuffle=trains),
    )


def masks(args, folder, trains):
    dataset = dict(
        type='mmseg.BaseSegDataset',
        data_root=str(folder),
        data_prefix=dict(img_path='img', seg_map_path='mask'),
        metainfo=dict(classes=STREET),
    )
    return loader(args, dataset, 'PackSegInputs', trains)


def schedule(args, rate, seed, **train_cfg):
    """Return the settings that all runs have: AdamW, with a warm-up and a cosine."""
    steps, warm = args.iterations, args.iterations // 10
    return dict(
        train_cfg=dict(
            train_cfg, type='OmniIterTrainLoop', max_iters=steps, val_interval=steps
        ),
        optim_wrapper=dict(optimizer=dict(type='AdamW', lr=rate)),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.04, by_epoch=False, end=warm),
            dict(type='CosineAnnealingLR', by_epoch=False, begin=warm),
        ],
        default_hooks=dict(checkpoint=None),
        randomness=dict(seed=seed),
    )


def _result(config_of, args, case):
    path = args.out / 'results' / f'{", ".join(map(str, case))}.json'
    if not path.exists():
        torch.set_num_threads(1)
        warnings.simplefilter('ignore')
        cfg = Config(config_of(args, *case))
        with (
            tempfile.TemporaryDirectory() as cfg.work_dir,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            (runner := Runner.from_cfg(cfg)).train()
        logged = {
            key.removeprefix('train/'): float(buffer.current())
            for key, buffer in runner.message_hub.log_scalars.items()
        }
        metrics = mmext_omni.eval_history(runner)[-1]['metrics']
        path.write_text(json.dumps({**logged, **metrics}))
    return json.loads(path.read_text())


def run_all(config_of, args, cases):
    """Train each case with each seed, and return its last logs and scores by seed."""
    runs = [(*case, seed) for case in cases for seed in args.seeds]
    with multiprocessing.get_context('spawn').Pool(args.jobs) as pool:
        results = dict(zip(runs, pool.map(partial(_result, config_of, args), runs, 1)))
    return {case: [results[(*case, seed)] for seed in args.seeds] for case in cases}


def cell(scores, sign=''):
    spread = statistics.stdev(scores) if len(scores) > 1 else 0
    return f'{statistics.mean(scores):{sign}.1f} ± {spread:.1f}'


def print_table(titles, rows):
    for cells in (titles, ['---'] * len(titles), *rows):
        print(f'| {" | ".join(cells)} |')
