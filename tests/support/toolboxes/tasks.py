"""The example of three tasks, on narrowed copies of the three configs that it names."""

import re
from pathlib import Path

from mmengine.config import Config

from tests.support.toolboxes.configs import EXAMPLES, narrowed

SCORES = dict(main='coco/bbox_mAP', seg='seg/mIoU', cls='cls/accuracy/top1')


def plain(name):
    """A narrowed config with nothing of this package in it."""
    cfg = narrowed(name)
    cfg.train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=2)
    cfg.val_cfg, cfg.test_cfg = dict(type='ValLoop'), dict(type='TestLoop')
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', interval=1)
    cfg.default_hooks.pop('eval', None)
    for key in ('custom_imports', 'sets'):
        cfg.pop(key)
    return cfg


def three_tasks(**options):
    """8 iterations of three steps each, in 2 epochs."""
    det = plain('retinanet')
    det.model.neck.out_channels = det.model.bbox_head.in_channels = 32
    det.model.bbox_head.feat_channels = 32
    files = dict(mmdet=det, mmseg=plain('deeplabv3'), mmpretrain=plain('resnet'))
    for toolbox, cfg in files.items():
        cfg.dump(f'{toolbox}_task.py')
    text = (EXAMPLES / 'three_tasks.py').read_text()
    Path('tasks.py').write_text(re.sub(r"'(mm\w+)::\S+\.py'", r"'\1_task.py'", text))
    cfg = Config.fromfile('tasks.py')
    cfg.merge_from_dict(options)
    return cfg


def predictions(sample):
    if 'pred_instances' in sample:
        return sample.pred_instances.bboxes, sample.pred_instances.scores
    return sample.seg_logits.data if 'seg_logits' in sample else sample.pred_score
