"""The toolboxes' own models, on two sources that label different classes.

Main labels red and green, and web labels blue.
"""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.hub import get_config
from PIL import Image

from mmext_omni import current_source
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import edit_json
from tests.support.toolboxes.configs import every_dict
from tests.support.toolboxes.others import YOLO
from tests.support.toolboxes.running import runner_of
from tests.support.toys import Do

RED, GREEN, BLUE = range(3)
CONCAT = dict(type='JointMix', combine='concat')
#: The layers that score classes, and how many logits they give for an anchor.
CLASS_LAYERS = dict(
    retinanet=('retina_cls', 3),
    fcos=('conv_cls', 3),
    atss=('atss_cls', 3),
    gfl=('gfl_cls', 3),
    rtmdet=(r'rtm_cls\.\d', 3),
    faster_rcnn=('fc_cls', 4),
    mask_rcnn=('fc_cls', 4),
    cascade_rcnn=('fc_cls', 4),
    detr=('fc_cls', 4),
    dino=(r'cls_branches\.\d', 3),
    yolov8=(r'cls_preds\.\d', 3),
)
DETECTORS = dict(
    retinanet='mmdet::retinanet/retinanet_r18_fpn_1x_coco.py',
    fcos='mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    atss='mmdet::atss/atss_r50_fpn_1x_coco.py',
    gfl='mmdet::gfl/gfl_r50_fpn_1x_coco.py',
    rtmdet='mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
    yolox='mmdet::yolox/yolox_tiny_8xb8-300e_coco.py',
    faster_rcnn='mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
    mask_rcnn='mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
    cascade_rcnn='mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py',
    detr='mmdet::detr/detr_r18_8xb2-500e_coco.py',
    dino='mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py',
    yolov5=YOLO['yolov5'],
    yolov8=YOLO['yolov8'],
    ssd='mmdet::ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py',
    fovea='mmdet::foveabox/fovea_r50_fpn_4xb4-1x_coco.py',
)
_NARROWER = dict(
    init_cfg=None,
    pretrained=None,
    num_classes=3,
    stacked_convs=1,
    fc_out_channels=32,
    num_convs=1,
    num=16,
    nms_pre=20,
    max_per_img=10,
    num_queries=20,
    num_dn_queries=8,
    feedforward_channels=32,
    num_points=4,
    batch_augments=None,
    use_syncbn=False,
)


def model_of(path):
    """A config's model, with three classes and fewer weights."""
    base = get_config(path)
    model = {'data_preprocessor': base.get('data_preprocessor'), **base.model}
    model = Config(dict(model=model)).model
    for part in every_dict(model):
        part.update({key: _NARROWER[key] for key in _NARROWER.keys() & part.keys()})
        if part.get('type') == 'SyncBN':
            part['type'] = 'BN'
    return model


def config_of(model, scope, main, web, iterations=2, **train_cfg):
    """Trains on `main` and on `web` in turn."""
    loader = dict(batch_size=2, sampler=dict(type='DefaultSampler', shuffle=False))
    return Config(
        dict(
            default_scope=scope,
            model=model,
            train_dataloader=dict(loader, **main),
            train_cfg=dict(
                type='OmniIterTrainLoop',
                max_iters=iterations,
                sources=dict(web=dict(loader, **web)),
                classes='union',
                **train_cfg,
            ),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-4)),
            default_hooks=dict(checkpoint=None),
            randomness=dict(seed=0),
        )
    )


def boxes(name, classes, with_objects=True, with_mask=False):
    data.write_coco(f'{name}.json', name, 4, classes)
    if not with_objects:
        edit_json(f'{name}.json', lambda file: file['annotations'].clear())
    pipeline = [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations', with_mask=with_mask),
        dict(type='mmdet.Resize', scale=(96, 96), keep_ratio=True),
        dict(type='mmdet.PackDetInputs'),
    ]
    return dict(
        type='CocoDataset',
        ann_file=f'{name}.json',
        data_prefix=dict(img=name),
        metainfo=dict(classes=classes),
        pipeline=pipeline,
    )


def detection(name, with_objects=True, **train_cfg):
    model, scope = model_of(DETECTORS[name]), DETECTORS[name].partition(':')[0]
    with_mask = 'mask_head' in model.get('roi_head', ())
    main = dict(dataset=boxes('main', ('red', 'green'), with_objects, with_mask))
    web = dict(dataset=boxes('web', ('blue',), with_objects, with_mask))
    if scope == 'mmyolo':
        main['collate_fn'] = dict(type='yolov5_collate')
        for source in (main, web):
            source['dataset']['type'] = 'YOLOv5CocoDataset'
    return config_of(model, scope, main, web, **train_cfg)


def all_absent(cfg):
    cfg.train_dataloader.absent = cfg.train_cfg.sources.web.absent = 'all'
    return cfg


def layers(model, pattern):
    found = [m for path, m in model.named_modules() if re.search(f'({pattern})$', path)]
    assert found
    return found


def gradients(cfg, pattern, before=None):
    """For each source, the gradient of each output of the layers that match.

    Of a mixed batch, main has the first half of the rows.
    """
    found = defaultdict(list)

    def keep(gradient, source, layer):
        if isinstance(layer, torch.nn.Linear) and gradient.ndim == 4:
            gradient = gradient.transpose(0, 1).flatten(
                1, 2
            )  # DETR's layers come first
        halves = zip(('main', 'web'), gradient.chunk(2))
        for name, part in [(source, gradient)] if source else halves:
            found[name].append(part)

    def on_output(layer, inputs, output):
        if output.requires_grad:
            source = current_source()
            output.register_hook(lambda gradient: keep(gradient, source, layer))

    def watch(runner):
        with torch.no_grad():
            before and before(runner.model)
        for layer in layers(runner.model, pattern):
            layer.register_forward_hook(on_output)

    runner = runner_of(cfg)
    runner.register_hook(Do(before_train=watch))
    runner.train()
    return found


def pushed_down(outputs, width=3):
    """The classes whose logit some gradient in `outputs` lowers."""
    rows = [
        (g.movedim(1, -1) if g.ndim == 4 else g).reshape(-1, width) for g in outputs
    ]
    return set(torch.cat(rows)[:, :3].gt(0).any(0).nonzero().flatten().tolist())


SEGMENTORS = dict(
    deeplabv3='mmseg::deeplabv3/deeplabv3_r18-d8_4xb2-80k_cityscapes-512x1024.py',
    ocrnet='mmseg::ocrnet/ocrnet_hr18s_4xb2-40k_cityscapes-512x1024.py',
    ddrnet='mmseg::ddrnet/ddrnet_23-slim_in1k-pre_2xb6-120k_cityscapes-1024x1024.py',
    mask2former='mmseg::mask2former/mask2former_r50_8xb2-90k_cityscapes-512x1024.py',
)


def masks(name, colours):
    """Stripes in these colours. `colours` gives the colour of each class."""
    by_label = dict(enumerate(colours.values()))
    data.write_stripes(f'{name}/img/{{}}.jpg', f'{name}/mask/{{}}.png', 4, by_label)
    steps = 'LoadImageFromFile', 'LoadAnnotations', 'PackSegInputs'
    return dict(
        type='BaseSegDataset',
        data_root=name,
        data_prefix=dict(img_path='img', seg_map_path='mask'),
        metainfo=dict(classes=tuple(colours)),
        pipeline=[dict(type=step) for step in steps],
    )


def segmentation(name, **train_cfg):
    """Main labels every pixel. In web's background, red and green go unlabelled."""
    model = model_of(SEGMENTORS[name])
    model.data_preprocessor.size = data.SIDE, data.SIDE
    model.data_preprocessor.pop('test_cfg', None)
    main = masks('main', dict(red='red', green='green'))
    web = masks('web', dict(background='red', blue='blue'))
    return config_of(model, 'mmseg', dict(dataset=main), dict(dataset=web), **train_cfg)


def only_background(cfg):
    for path in Path('web/mask').iterdir():
        data.save(path, np.zeros_like(Image.open(path)))
    return cfg
