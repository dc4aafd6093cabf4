"""mmdet's RetinaNet, mmseg's DeepLabV3 and an mmpretrain classifier on one ResNet-18.

Expects data/coco, data/cityscapes and data/imagenet, as those toolboxes do.
"""

_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'
custom_imports = dict(imports=['mmext_omni'])

seg = dict(like='mmseg::deeplabv3/deeplabv3_r18-d8_4xb2-80k_cityscapes-512x1024.py')
cls = dict(like='mmpretrain::resnet/resnet18_8xb32_in1k.py')

model = dict(
    _delete_=True,
    type='OmniModel',
    tasks=dict(
        main=_base_.model,
        seg=dict(seg, backbone=dict(type='ResNet')),  # its own has other weights
        cls=cls,
    ),
    shared=['backbone'],
)
train_cfg = dict(
    type='OmniEpochTrainLoop', sources=dict(seg=seg, cls=dict(cls, loss_weight=0.5))
)
val_cfg = dict(
    type='OmniValLoop',
    sources=dict(seg=seg, cls=cls),
    score={'coco/bbox_mAP': 100, 'seg/mIoU': 1, 'cls/accuracy/top1': 1},
)
default_hooks = dict(checkpoint=dict(type='OmniCheckpointHook', save_best='score'))
