"""Trains and scores one model, through the Runner."""

import contextlib
import io
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import models
import splits
import torch
from mmengine.config import Config
from mmengine.registry import METRICS, TRANSFORMS
from mmengine.runner import Runner
from mmseg.evaluation import IoUMetric

import mmext_omni

SEGMENTORS = 'FPN segmentor', 'FPN segmentor, backbone trained'
#: Among labelled red cells, these are slow to learn the few platelets.
SLOW_LEARNERS = 'RTMDet', 'YOLOX'
#: The ways in which the sources make one step, and their `combine`.
JOINT = dict(mixed='concat', summed='sum')
#: Begins the name of a class's score on the images of its own source alone.
OWN_IMAGES = 'own images: '


class Run(NamedTuple):
    """One training run.

    `way` is 'full', 'plain', 'rule', or one of `JOINT`; 'only 0' or 'only 1' for one
    source; 'fewer' for full labels on half the images; 'void' to ignore backgrounds.
    `start` is the way of a run whose weights it starts from.
    """

    model: str
    split: str
    way: str
    seed: int
    start: str = ''

    def path(self, out, suffix):
        return Path(out, 'results', ', '.join(map(str, self)) + suffix)


@METRICS.register_module()
class ClassIoU(IoUMetric):
    def compute_metrics(self, results):
        overlap, union = (sum(areas) for areas in list(zip(*results))[:2])
        return dict(zip(self.dataset_meta['classes'], (overlap / union).tolist()))


@TRANSFORMS.register_module()
class CoarserMask:
    """Keeps every fourth pixel of a mask, or the loss would take most of the time."""

    def __call__(self, results):
        return dict(results, gt_seg_map=results['gt_seg_map'][2::4, 2::4].copy())


def loader(folder, classes, run, trains):
    if run.model in SEGMENTORS:
        dataset = dict(
            type='BaseSegDataset', data_prefix=dict(img_path='img', seg_map_path='mask')
        )
        pack = 'PackSegInputs'
    else:
        dataset = dict(
            type='CocoDataset', ann_file='labels.json', data_prefix=dict(img='img')
        )
        pack = 'PackDetInputs'
    shrink = 2 if run.model == SEGMENTORS[1] else 1
    resize = dict(type='Resize', scale=tuple(side // shrink for side in splits.SCALE))
    steps = [dict(type='LoadAnnotations'), resize]
    if not trains:
        steps.reverse()  # the truth is scored at its own size
    elif run.model in SEGMENTORS:
        steps.append(dict(type='CoarserMask'))
    dataset.update(
        data_root=str(folder),
        metainfo=dict(classes=classes),
        test_mode=not trains,
        pipeline=[dict(type='LoadImageFromFile'), *steps, dict(type=pack)],
    )
    kind = 'InfiniteSampler' if trains else 'DefaultSampler'
    return dict(dataset=dataset, batch_size=4, sampler=dict(type=kind, shuffle=trains))


def ap50(folder):
    # Its table of classes wants six thresholds, and reports their mean.
    options = dict(iou_thrs=[0.5] * 6, classwise=True)
    return dict(type='CocoMetric', ann_file=str(folder / 'labels.json'), **options)


def config_of(run, out, weights, steps):
    apart = splits.Split('', splits.CELLS, ('kangaroo',), False)
    split, folder = splits.SPLITS.get(run.split, apart), Path(out, run.split)
    has_masks, is_alone = run.model in SEGMENTORS, run.way.startswith('only')
    rest = ('background',) * has_masks
    sources, names = [], []
    for half in [int(run.way[-1])] if is_alone else (0, 1):
        kind = run.way if run.way in ('full', 'fewer') else 'partial'
        classes = split[1 + half] + rest if kind == 'partial' else split.classes
        sources.append(loader(folder / f'{kind} {half}', classes, run, trains=True))
        if run.way == 'plain':
            sources[-1]['absent'] = 'all'
        if run.way == 'void':
            sources[-1]['labels'], classes = dict(background=None), split[1 + half]
        names += [name for name in classes if name not in names]

    test = loader(folder / 'test', split.classes, run, trains=False)
    others = [name for name in split.classes if name not in names]
    test['labels'] = dict.fromkeys(others, 'background' if has_masks else None)
    is_frozen = run.model != SEGMENTORS[1]
    backbone = dict(type='PretrainedResNet', weights=weights, is_frozen=is_frozen)
    if has_masks:
        model, metric = models.segmentor(len(names), backbone), dict(type='ClassIoU')
    else:
        scales = (2, 3.5, 8) if split is apart else (2, 3.5)
        model = models.detector(run.model, len(names), backbone, scales)
        metric = ap50(folder / 'test')
    sets = {}
    for half in (0, 1) if split is apart else ():
        own = folder / f'test {half}'
        dataloader = loader(own, split[1 + half], run, trains=False)
        sets[f'own{half}'] = dict(dataloader=dataloader, evaluator=ap50(own))

    rate = 5e-3 if has_masks else 3e-3
    if run.model in SLOW_LEARNERS:
        steps, rate = 3 * steps, 1e-2
    steps = steps // 2 if run.start else steps
    mix = dict(type='JointMix', combine=JOINT[run.way]) if run.way in JOINT else None
    start = run._replace(way=run.start, start='').path(out, '.pth')
    return Config(
        dict(
            default_scope='mmseg' if has_masks else 'mmdet',
            model=model,
            load_from=str(start) if run.start else None,
            train_dataloader=sources[0],
            train_cfg=dict(
                type='OmniIterTrainLoop',
                max_iters=steps,
                val_interval=steps,
                sources=dict(zip(['second'], sources[1:])),
                classes='union',
                mix=mix,
            ),
            optim_wrapper=dict(
                optimizer=dict(type='AdamW', lr=rate),
                clip_grad=dict(max_norm=5),
                paramwise_cfg=dict(
                    custom_keys=dict(backbone=dict(lr_mult=0.2)), bypass_duplicate=True
                ),
            ),
            param_scheduler=[
                dict(
                    type='LinearLR', start_factor=0.04, by_epoch=False, end=steps // 10
                ),
                dict(type='CosineAnnealingLR', by_epoch=False, begin=steps // 10),
            ],
            val_dataloader=test,
            val_cfg=dict(type='OmniValLoop', sources=sets),
            val_evaluator=metric,
            default_hooks=dict(checkpoint=None),
            randomness=dict(seed=run.seed),
        )
    )


def scores_of(run, out, weights, steps):
    """Return each class's AP50 or IoU. A run that `out` has already is not repeated."""
    path = run.path(out, '.json')
    if path.exists():
        return json.loads(path.read_text())
    if run.start:
        scores_of(run._replace(way=run.start, start=''), out, weights, steps)
    torch.set_num_threads(1)
    warnings.simplefilter('ignore')
    cfg = config_of(run, out, weights, steps)
    with (
        tempfile.TemporaryDirectory() as cfg.work_dir,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        (runner := Runner.from_cfg(cfg)).train()
        if run.way == 'only 0' and not run.start:
            runner.save_checkpoint(
                str(path.parent),
                run.path(out, '.pth').name,
                save_optimizer=False,
                save_param_scheduler=False,
                by_epoch=False,
            )
    metrics = mmext_omni.eval_history(runner)[-1]['metrics']
    by_name = {
        key.removeprefix('coco/').removesuffix('_precision'): v
        for key, v in metrics.items()
    }
    test = cfg.val_dataloader
    known = [name for name in test.dataset.metainfo.classes if name not in test.labels]
    scores = {name: 100 * by_name[name] for name in known}
    for key, value in metrics.items():
        if found := re.fullmatch(r'own./coco/(.*)_precision', key):
            scores[OWN_IMAGES + found[1]] = 100 * value
    path.write_text(json.dumps(scores))
    return scores
