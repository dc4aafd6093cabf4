"""What the rules for partial labels add to a step of the toolboxes' own models.

Two sources of the same images take turns in one run. Main lists all classes, so its
steps are stock. The other source lists half of them. Each step is an iteration of its
own, since an iteration's second step can be slower whatever its source.
"""

import json
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from harness import isolated, ratio_row
from mmengine.hub import get_config
from mmengine.runner import Runner
from PIL import Image

import mmext_omni

SIDE, MASK_SIDE, WARM_UP = 512, 192, 1
MODELS = {
    'RetinaNet': 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py',
    'YOLOX': 'mmdet::yolox/yolox_tiny_8xb8-300e_coco.py',
    'Faster R-CNN': 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
    'DeepLabV3': 'mmseg::deeplabv3/deeplabv3_r18-d8_4xb2-80k_cityscapes-512x1024.py',
}


def boxes(count):
    names = [str(number) for number in range(count)]
    objects = [
        dict(
            id=n, image_id=n % 2, category_id=n, bbox=[20 * n, 9 * n, 90, 70], area=6300
        )
        for n in range(14)
    ]
    file = dict(
        images=[
            dict(id=n, file_name=f'{n}.jpg', width=SIDE, height=SIDE) for n in (0, 1)
        ],
        annotations=objects,
        categories=[dict(id=number, name=name) for number, name in enumerate(names)],
    )
    Path(f'{count}.json').write_text(json.dumps(file))
    dataset = dict(
        type='CocoDataset', ann_file=f'{count}.json', data_prefix=dict(img='img')
    )
    return loader(dataset, names, 'PackDetInputs')


def masks(count):
    names = [str(number) for number in range(count)]
    prefix = dict(img_path='img', seg_map_path='mask')
    rest = ['background'] * (count < 19)
    return loader(
        dict(type='BaseSegDataset', data_prefix=prefix), names + rest, 'PackSegInputs'
    )


def loader(dataset, names, pack):
    steps = [dict(type=step) for step in ('LoadImageFromFile', 'LoadAnnotations', pack)]
    dataset = dict(dataset, metainfo=dict(classes=names), pipeline=steps)
    return dict(dataset=dataset, batch_size=2, sampler=dict(type='InfiniteSampler'))


def write_images(side):
    rng = np.random.default_rng(0)
    for folder in ('img', 'mask'):
        Path(folder).mkdir()
    for number in (0, 1):
        Image.fromarray(rng.integers(256, size=(side, side, 3), dtype='uint8')).save(
            f'img/{number}.jpg'
        )
        blocks = rng.integers(10, size=(8, 8), dtype='uint8')
        Image.fromarray(np.kron(blocks, np.ones((side // 8,) * 2, 'uint8'))).save(
            f'mask/{number}.png'
        )


def seconds_by_source(path, rounds):
    torch.set_num_threads(1)
    cfg, scope = get_config(path), path.partition('::')[0]
    write_images(SIDE if scope == 'mmdet' else MASK_SIDE)
    model = cfg.model
    model.backbone.init_cfg = model.data_preprocessor.batch_augments = None
    main, half = (boxes(80), boxes(40)) if scope == 'mmdet' else (masks(19), masks(9))
    if scope == 'mmseg':
        model.pretrained, model.data_preprocessor.size = None, (MASK_SIDE,) * 2
    runner = Runner(
        model,
        'run',
        train_dataloader=main,
        train_cfg=dict(
            type='OmniIterTrainLoop',
            max_iters=2 * (WARM_UP + rounds),
            sources=dict(half=half),
            mix=dict(type='WeightedMix', weights=[1, 1], order='even'),
        ),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0)),
        default_hooks=dict(checkpoint=None),
        default_scope=scope,
    )
    seconds, train_step = defaultdict(list), runner.model.train_step

    def timed_step(*args, **kwargs):
        start = time.process_time()
        logs = train_step(*args, **kwargs)
        seconds[mmext_omni.current_source()].append(time.process_time() - start)
        return logs

    runner.model.train_step = timed_step
    runner.train()
    return seconds['half'][WARM_UP:], seconds['main'][WARM_UP:]


def run(rounds, jpegs):
    for name, path in MODELS.items():
        times = isolated(seconds_by_source, path, 2 * rounds + 1)
        work = f'CPU time of a step of {name}, with half the classes unknown'
        yield ratio_row(work, 'none unknown', *times, 's', at_most=1.03)
