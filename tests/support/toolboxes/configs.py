"""The toolboxes' own configs on two sources, narrowed to train in seconds."""

from pathlib import Path

from mmengine.config import Config

from tests.support.toolboxes import data
from tests.support.toys import ROOT

EXAMPLES = ROOT / 'configs/examples'
RTMDET = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'
SEMI = (
    'mmdet::soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py'
)
#: For each: its toolbox, its example, and a base in place of the example's.
MODELS = dict(
    retinanet=(
        'mmdet',
        'mmdet_rtmdet',
        'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py',
    ),
    rtmdet=('mmdet', 'mmdet_rtmdet', RTMDET),
    yolox=('mmdet', 'mmdet_rtmdet', 'mmdet::yolox/yolox_tiny_8xb8-300e_coco.py'),
    soft_teacher=('mmdet', 'mmdet_rtmdet', SEMI),
    deeplabv3=('mmseg', 'mmseg_deeplabv3', None),
    rtmpose=('mmpose', 'mmpose_rtmpose', None),
    resnet=('mmpretrain', 'mmpretrain_resnet18', None),
)
WRITERS = dict(
    mmdet=data.write_boxes,
    mmseg=data.write_masks,
    mmpose=data.write_keypoints,
    mmpretrain=data.write_folders,
)
SIZES = ('scale', 'img_scale', 'crop_size', 'size')


def every_dict(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from every_dict(item)


def narrowed(name, write_data=True):
    """8 iterations in 2 epochs, with checkpoints at 5 and 8 and a switch in between."""
    toolbox, example, base = MODELS[name]
    if write_data:
        WRITERS[toolbox]()
    text = (EXAMPLES / f'{example}.py').read_text()
    Path('example.py').write_text(text.replace(RTMDET, base or RTMDET))
    cfg = Config.fromfile('example.py')
    for part in every_dict(dict(cfg)):
        shrink(part, toolbox)

    cfg.randomness = dict(seed=0)
    cfg.custom_imports.imports.append('tests.support.toolboxes.oracles')
    cfg.train_cfg.pop('dynamic_intervals', None)
    if 'max_epochs' in cfg.train_cfg:
        cfg.train_cfg.update(max_epochs=2, val_interval=1)
    else:
        cfg.train_cfg.update(type='OmniIterTrainLoop', max_iters=8, val_interval=4)
    saver = dict(
        type='OmniCheckpointHook', by_epoch=False, interval=5, max_keep_ckpts=2
    )
    cfg.default_hooks.checkpoint.update(saver)
    cfg.default_hooks.logger.interval = 1
    cfg.optim_wrapper.optimizer.lr = 1e-3
    if name == 'soft_teacher':
        shrink_soft_teacher(cfg)
    return cfg


def shrink(part, toolbox):
    kind = part.get('type')
    changes = dict(
        init_cfg=None,
        pretrained=None,
        batch_size=2,
        num_workers=0,
        persistent_workers=False,
        pin_memory=False,
        switch_epoch=1,
        action_epoch=2,
        num_last_epochs=0,
        num_samples=4,
        border=(-32, -32),
        random_size_range=(64, 160),
        widen_factor=0.375,
        stacked_convs=1,
        nms_pre=20,
        max_per_img=10,
        score_thr=0.0,
    )
    if toolbox != 'mmseg':
        changes['num_classes'] = 3
    if toolbox in ('mmdet', 'mmseg'):
        changes.update(dict.fromkeys(SIZES, (64, 64)))
    else:
        changes.update(scale=32, crop_size=32)
    for key in changes.keys() & part.keys():
        part[key] = changes[key]
    if kind == 'BatchSyncRandomResize':
        part['interval'] = 2
    if kind == 'SyncBN':
        part['type'] = 'BN'  # which gloo can run
    if kind == 'RandomResize' and 'ratio_range' not in part:
        part['scale'] = [(64, 64), (80, 80)]
    if kind == 'RTMDet':
        part['use_syncbn'] = False
    if kind == 'CocoDataset' and toolbox == 'mmdet':
        part['metainfo'] = dict(classes=data.MAIN)
    if kind == 'Accuracy' or ('topk' in part and toolbox == 'mmpretrain'):
        part['topk'] = (1,)
    for key in {'pipeline', 'switch_pipeline'} & part.keys():
        part[key] = [step for step in part[key] if step['type'] != 'Albumentation']


def shrink_soft_teacher(cfg):
    detector = cfg.model.detector
    detector.backbone.update(depth=18, style='pytorch')
    detector.neck.update(in_channels=[64, 128, 256, 512], out_channels=16)
    detector.rpn_head.update(in_channels=16, feat_channels=16)
    detector.roi_head.bbox_roi_extractor.out_channels = 16
    detector.roi_head.bbox_head.update(in_channels=16, fc_out_channels=32)
    cfg.optim_wrapper.optimizer.lr = 1e-6
    cfg.train_dataloader.sampler.source_ratio = [1, 1]
    for part in cfg.train_dataloader.dataset.datasets:
        part.data_prefix.img = 'semi/'
    # Its dataset holds a labelled and an unlabelled one, so the source names both.
    labelled, unlabelled = cfg.train_dataloader.dataset.datasets
    web = cfg.train_cfg.sources.web
    parts = [{**one, **web.dataset} for one in (labelled, unlabelled)]
    web.dataset = dict(datasets=parts)


def with_oracle(name, **options):
    """The config, with a model that knows every answer in main's classes."""
    cfg = narrowed(name, **options)
    cfg.model = dict(type='Oracle', toolbox=MODELS[name][0])
    cfg.custom_hooks, cfg.data_preprocessor = [], None
    cfg.optim_wrapper = dict(optimizer=dict(type='SGD', lr=0))
    return cfg
