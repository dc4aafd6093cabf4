"""The own configs of mmaction2, mmyolo and mmocr, narrowed, with a second source.

Each runs for 3 epochs of 2 iterations, and its scores are not zero even so.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cv2
import mmcv
import mmdet
import numpy as np
from mmengine.config import Config

from tests.support.toolboxes import data
from tests.support.toolboxes.configs import every_dict

# mmaction2's wheel imports a module that it lacks. The others' caps are too low.
sys.modules['mmaction.models.localizers.drn.drn'] = SimpleNamespace(DRN=None)
with (
    mock.patch.object(mmcv, '__version__', '2.0.1'),
    mock.patch.object(mmdet, '__version__', '3.1.0'),
):
    import mmocr  # noqa: F401
    import mmyolo  # noqa: F401

TSN = (
    'mmaction::recognition/tsn/'
    'tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb.py'
)
OMNISOURCE = (
    'mmaction::recognition/omnisource/'
    'slowonly_r50_8xb16-8x8x1-256e_imagenet-kinetics400-rgb.py'
)
YOLO = dict(
    yolov5='mmyolo::yolov5/yolov5_n-v61_syncbn_fast_8xb16-300e_coco.py',
    yolov7='mmyolo::yolov7/yolov7_tiny_syncbn_fast_8x16b-300e_coco.py',
    yolov8='mmyolo::yolov8/yolov8_n_syncbn_fast_8xb16-500e_coco.py',
    yolox='mmyolo::yolox/yolox_s_fast_8xb8-300e_coco.py',
)
_SMALL = dict(
    init_cfg=None,
    pretrained=None,
    batch_size=2,
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
)


def _read(path, **changes):
    package, name = path.split('::')
    folder = Path(__import__(package).__file__).with_name('.mim') / 'configs'
    cfg = Config(Config.fromfile(folder / name).to_dict())
    for part in every_dict(dict(cfg)):
        small = {**_SMALL, **changes}
        part.update({key: small[key] for key in small.keys() & part.keys()})
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    cfg.randomness, cfg.custom_imports = dict(seed=0), dict(imports=['mmext_omni'])
    cfg.default_hooks.logger.interval = 1
    cfg.default_hooks.checkpoint = dict(
        type='OmniCheckpointHook', by_epoch=False, interval=1
    )
    return cfg


def _with_web(cfg, train, val):
    cfg.train_cfg = dict(
        type='OmniEpochTrainLoop',
        max_epochs=3,
        val_interval=3,
        sources=dict(web=dict(like='main', dataset=train)),
    )
    web = dict(like='main', dataloader=dict(dataset=val))
    cfg.val_cfg = dict(type='OmniValLoop', sources=dict(web=web))
    return cfg


def yolo(name):
    size = dict.fromkeys(('scale', 'img_scale'), (64, 64))
    cfg = _read(
        YOLO[name],
        **size,
        border=(-32, -32),
        random_size_range=(64, 128),
        num_classes=3,
        batch_shapes_cfg=None,
        widen_factor=0.125,
        nms_pre=30,
        max_per_img=10,
        score_thr=0.0,
        num_last_epochs=1,
        switch_epoch=1,
        max_epochs=3,
        warmup_epochs=1,
    )
    data.write_coco('main.json', 'main', 4, data.MAIN)
    data.write_coco('web.json', 'web', 5, data.WEB)
    files = {
        n: dict(ann_file=f'{n}.json', data_prefix=dict(img=n)) for n in ('main', 'web')
    }
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.update(
            files['main'], data_root='', metainfo=dict(classes=data.MAIN)
        )
    for part in every_dict(dict(cfg)):
        # mmdet's wrapper gives Albumentations 2 keys that it refuses.
        for key in {'pipeline', 'switch_pipeline'} & part.keys():
            part[key] = [step for step in part[key] if step['type'] != 'mmdet.Albu']
    cfg.val_evaluator.update(ann_file='main.json', iou_thrs=[0.001])
    if name == 'yolox':
        cfg.param_scheduler = cfg.param_scheduler[:1]
        cfg.model.data_preprocessor.batch_augments[0].interval = 2
    else:
        cfg.default_hooks.param_scheduler.update(warmup_epochs=1, warmup_mim_iter=1)
    return _with_web(cfg, files['web'], files['web'])


def _videos(root, count):
    Path(root).mkdir()
    for number in range(count):
        codec = cv2.VideoWriter_fourcc(*'MJPG')
        writer = cv2.VideoWriter(f'{root}/{number}.avi', codec, 5, (data.SIDE,) * 2)
        for frame in range(6):
            pixels = data.noise(frame) // 2 + data.RGB[data.MAIN[number % 3]]
            writer.write(pixels.astype(np.uint8))
        writer.release()
    Path(f'{root}.txt').write_text('\n'.join(f'{n}.avi {n % 3}' for n in range(count)))
    return dict(ann_file=f'{root}.txt', data_prefix=dict(video=root))


def _on_videos(path, **changes):
    cfg, main = _read(path, crop_size=32, **changes), _videos('main', 4)
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.update(main)
        for step in loader.dataset.pipeline:
            if step.type == 'Resize':
                step.scale = (-1, 40) if step.scale[0] == -1 else (32, 32)
    cfg.val_evaluator.metric_options = dict(top_k_accuracy=dict(topk=(1, 2)))
    web = _videos('web', 5)
    return _with_web(cfg, web, web)


def tsn():
    return _on_videos(TSN, depth=18, in_channels=512, num_classes=3)


def omnisource():
    """As the manual turns `MultiLoaderEpochBasedTrainLoop` into sources."""
    cfg = _on_videos(OMNISOURCE, image_classes=5, video_classes=3, clip_len=2)
    cfg.model.backbone.layers = [1, 1, 1, 1]
    data.write_folders()
    steps = [
        dict(type='LoadRGBFromFile'),
        dict(type='mmpretrain.RandomResizedCrop', scale=32),
        dict(type='mmpretrain.PackInputs'),
    ]
    images = dict(
        type='mmpretrain.CustomDataset', data_root='data/train', pipeline=steps
    )
    cfg.train_cfg.sources.web = dict(dataset=images, batch_size=3, labels='own')
    cfg.train_cfg.mix = dict(type='JointMix', combine='tuple', length='min')
    return cfg


def _write_texts(name, task, instances):
    rows = []
    for number in range(4):
        pixels = data.noise(number + len(name))
        pixels[20:60, 10:80] = 255
        data.save(f'{name}/{number}.jpg', pixels)
        size = dict(height=data.SIDE, width=data.SIDE)
        rows.append(dict(size, img_path=f'{number}.jpg', instances=instances))
    metainfo = dict(task_name=task, category=[dict(id=0, name='text')])
    Path(name, 'labels.json').write_text(
        json.dumps(dict(metainfo=metainfo, data_list=rows))
    )
    return dict(data_root=name, ann_file='labels.json', data_prefix=dict(img_path=''))


def dbnet():
    path = 'mmocr::textdet/dbnet/dbnet_resnet18_fpnc_1200e_icdar2015.py'
    cfg = _read(path, scale=(64, 64), size=(64, 64), lateral_channels=16)
    # So that a model of 6 steps finds some text.
    cfg.model.det_head.postprocessor.update(
        mask_thr=0.05, min_text_score=0, min_text_width=1
    )
    cfg.val_evaluator.update(
        match_iou_thr=0.01, pred_score_thrs=dict(start=0, stop=0.3, step=0.1)
    )
    word = dict(polygon=[10, 20, 80, 20, 80, 60, 10, 60], bbox=[10, 20, 80, 60])
    words = [dict(word, bbox_label=0, ignore=False)]
    main, web = (_write_texts(name, 'textdet', words) for name in ('main', 'web'))
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.update(main)
    return _with_web(cfg, web, web)


def crnn():
    cfg = _read('mmocr::textrecog/crnn/crnn_mini-vgg_5e_toy.py')
    Path('letters.txt').write_text('a\nb')
    cfg.model.decoder.dictionary.dict_file = 'letters.txt'
    cfg.optim_wrapper.optimizer.lr = 1e-3
    words = [dict(text='abba')]
    main, web = (_write_texts(name, 'textrecog', words) for name in ('main', 'web'))
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.datasets[0].update(main)
    return _with_web(cfg, web, web)
