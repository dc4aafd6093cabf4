"""Reading names and mapping labels, against building each dataset once with mmdet."""

import json
import tempfile
import time
from pathlib import Path

import mmdet.datasets
import mmdet.evaluation
import numpy as np
from harness import interleave, isolated, ratio_row
from mmengine.evaluator import Evaluator
from mmengine.hub import get_config
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, init_default_scope
from mmengine.runner import Runner

import mmext_omni  # noqa: F401

#: The images and the annotations of COCO 2017.
SIZES = dict(train=(118_287, 860_001), val=(5_000, 36_781))
NAMES = mmdet.datasets.CocoDataset.METAINFO['classes']


def write_files(folder):
    """Main's files, and web's, which list the categories in reverse and one more."""
    random = np.random.default_rng(0)
    for part, (images, count) in SIZES.items():
        polygons = random.uniform(0, 400, (1000, 1, 54)).round(2).tolist()
        annotations = [
            dict(
                id=n,
                image_id=n % images,
                category_id=n % 79 + 1,
                bbox=[10.5, 20.5, 30.5, 40.5],
                area=1235.25,
                iscrowd=0,
                segmentation=polygons[n % 1000],
            )
            for n in range(count)
        ]
        rows = [
            dict(id=n, file_name=f'{n}.jpg', width=640, height=480)
            for n in range(images)
        ]
        for source, names in dict(main=NAMES, web=('sign', *NAMES[::-1])).items():
            categories = [dict(id=n + 1, name=name) for n, name in enumerate(names)]
            content = dict(images=rows, annotations=annotations, categories=categories)
            Path(folder, f'{source}_{part}.json').write_text(json.dumps(content))


class NoModel(BaseModel):
    def forward(self):
        pass


def settings(folder):
    cfg = get_config('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py')
    for part in SIZES:
        cfg[f'{part}_dataloader'].dataset.ann_file = f'{folder}/main_{part}.json'
    cfg.val_evaluator.ann_file = f'{folder}/main_val.json'
    return cfg, {part: dict(ann_file=f'{folder}/web_{part}.json') for part in SIZES}


def ours(folder):
    cfg, web = settings(folder)
    sources = dict(web=dict(like='main', dataset=web['train']))
    sets = dict(web=dict(like='main', dataloader=dict(dataset=web['val'])))
    runner = Runner(
        NoModel(),
        'run',
        train_dataloader=cfg.train_dataloader,
        train_cfg=dict(
            type='OmniEpochTrainLoop', max_epochs=1, sources=sources, classes='union'
        ),
        optim_wrapper=cfg.optim_wrapper,
        **{f'{s}_dataloader': cfg.val_dataloader for s in ('val', 'test')},
        **{f'{s}_evaluator': cfg.val_evaluator for s in ('val', 'test')},
        val_cfg=dict(type='OmniValLoop', sources=sets),
        test_cfg=dict(type='OmniTestLoop', sources=sets),
        default_scope='mmdet',
    )
    began = time.perf_counter()
    runner.train_loop, runner.val_loop  # noqa: B018
    return time.perf_counter() - began


def stock(folder):
    cfg, web = settings(folder)
    init_default_scope('mmdet')
    began, kept = time.perf_counter(), []
    for part in SIZES:
        for own in ({}, dict(web[part], metainfo=dict(classes=('sign', *NAMES)))):
            kept.append(DATASETS.build({**cfg[f'{part}_dataloader'].dataset, **own}))
    kept += [Evaluator({**cfg.val_evaluator, **own}) for own in ({}, web['val'])]
    return time.perf_counter() - began


def run(rounds, jpegs):
    with tempfile.TemporaryDirectory() as folder:
        isolated(write_files, folder)
        seconds = interleave(min(rounds, 3), ours=(ours, folder), stock=(stock, folder))
    yield ratio_row(
        "start-up with `classes='union'`, on two sources and two sets of COCO's size",
        'building each dataset and metric once',
        *seconds.values(),
        's',
        at_most=1.25,
    )
