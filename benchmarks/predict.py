"""OmniPredictor on a detector, a segmentor and a classifier, against their exports.

The exports run one after another, each through its toolbox's own function. All tasks
have frozen BatchNorm, and the segmentor and the classifier get the detector's image.
"""

import contextlib
import io
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from harness import isolated, ratio_row
from mmdet.apis import inference_detector, init_detector
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmpretrain.apis import ImageClassificationInferencer
from mmseg.apis import inference_model, init_model

from mmext_omni import OmniPredictor
from mmext_omni.cli import export

EXAMPLE = Path(__file__).parents[1] / 'configs/examples/three_tasks.py'
SIZE = 640, 384
RUN = 'three.py', 'three.pth'


def write_run(like_main):
    cfg = Config.fromfile(EXAMPLE)
    for name, pack in dict(
        main='PackDetInputs', seg='PackSegInputs', cls='PackInputs'
    ).items():
        cfg.merge_from_dict({f'model.tasks.{name}.backbone.norm_eval': True})
        steps = [
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=SIZE),
            dict(type=pack),
        ]
        key = (
            'test_dataloader'
            if name == 'main'
            else f'val_cfg.sources.{name}.dataloader'
        )
        cfg.merge_from_dict({f'{key}.dataset.pipeline': steps})
    cfg.model.like_main, cfg.work_dir = like_main, 'run'
    cfg.dump(RUN[0])
    torch.save(Runner.from_cfg(cfg).model.state_dict(), RUN[1])
    cv2.imwrite(
        'image.jpg', np.random.randint(256, size=(*SIZE[::-1], 3), dtype='uint8')
    )


def exported_models():
    files = {}
    for task in ('main', 'seg', 'cls'):
        export.main([*RUN, '--out', task, '--task', task])
        files[task] = f'{task}/config.py', f'{task}/model.pth'
    detector = init_detector(*files['main'], device='cpu')
    segmentor = init_model(*files['seg'], device='cpu')
    segmentor.cfg.test_pipeline = segmentor.cfg.test_dataloader.dataset.pipeline
    init_default_scope('mmpretrain')
    classifier = ImageClassificationInferencer(*files['cls'], device='cpu')

    def run(image):
        init_default_scope('mmdet')
        inference_detector(detector, image)
        init_default_scope('mmseg')
        inference_model(segmentor, image)
        classifier(image)

    return run


def seconds(like_main, rounds):
    torch.set_num_threads(1)
    write_run(like_main)
    rivals = OmniPredictor(*RUN, main_pipeline=True, device='cpu'), exported_models()
    times = [], []
    for _ in range(1 + rounds):
        for rival, taken in zip(rivals, times):
            start = time.process_time()
            with contextlib.redirect_stderr(io.StringIO()):
                rival('image.jpg')
            taken.append(time.process_time() - start)
    return [taken[1:] for taken in times]


def run(rounds, jpegs):
    for title, like_main in {'at stride 8': [], '`like_main`': ['seg']}.items():
        work = f'CPU time of three tasks on an image, the segmentor {title}'
        times = isolated(seconds, like_main, rounds)
        yield ratio_row(work, 'their exports in turn', *times, 's')
