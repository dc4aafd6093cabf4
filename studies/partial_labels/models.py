"""Narrow versions of the toolboxes' models, on the first three stages of ResNet-18."""

import hashlib

import torch
from mmdet.models import ResNet
from mmengine.registry import MODELS
from safetensors.torch import load_file

NORM = dict(type='GN', num_groups=4)
IMAGENET = dict(mean=[123.7, 116.3, 103.5], std=[58.4, 57.1, 57.4], bgr_to_rgb=True)
STRIDES = [8, 16]
_features = {}


@MODELS.register_module()
class PretrainedResNet(ResNet):
    """If frozen, it computes each image's features only once in a process."""

    def __init__(self, weights, is_frozen):
        stages = dict(strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(1, 2))
        frozen = dict(frozen_stages=3 if is_frozen else -1, norm_eval=is_frozen)
        super().__init__(18, num_stages=3, **stages, **frozen)
        self.weights, self.is_frozen = weights, is_frozen

    def init_weights(self):
        self.load_state_dict(load_file(self.weights), strict=False)

    def forward(self, images):
        if not self.is_frozen:
            return super().forward(images)
        return tuple(map(torch.cat, zip(*map(self.features_of, images))))

    def features_of(self, image):
        key = hashlib.sha1(image[:, ::4, ::4].numpy().tobytes()).digest()
        if key not in _features:
            _features[key] = [
                level / level.std() for level in super().forward(image[None])
            ]
        return _features[key]


def assigner(positive, negative, lowest):
    return dict(
        type='MaxIoUAssigner',
        pos_iou_thr=positive,
        neg_iou_thr=negative,
        min_pos_iou=lowest,
    )


def sampler(count, positives, adds_truth):
    return dict(
        type='RandomSampler',
        num=count,
        pos_fraction=positives,
        add_gt_as_proposals=adds_truth,
    )


def detector(name, classes, backbone, anchor_scales=(2, 3.5)):
    anchors = dict(
        type='AnchorGenerator', scales=anchor_scales, ratios=[1.0], strides=STRIDES
    )
    nms = dict(type='nms', iou_threshold=0.5)
    results = dict(
        nms_pre=300, min_bbox_size=0, score_thr=0.05, nms=nms, max_per_img=60
    )
    proposals = dict(
        nms_pre=200, max_per_img=100, min_bbox_size=0, nms=dict(nms, iou_threshold=0.7)
    )
    dense = dict(
        num_classes=classes,
        in_channels=32,
        feat_channels=32,
        stacked_convs=1,
        norm_cfg=NORM,
    )
    everywhere = dict(allowed_border=-1, pos_weight=-1)
    l1 = dict(type='L1Loss')
    parts = {
        'RetinaNet': dict(
            type='RetinaNet',
            bbox_head=dict(
                dense,
                type='RetinaHead',
                anchor_generator=anchors,
                loss_cls=dict(type='FocalLoss', use_sigmoid=True),
                loss_bbox=l1,
            ),
            train_cfg=dict(
                everywhere,
                assigner=assigner(0.5, 0.4, 0),
                sampler=dict(type='PseudoSampler'),
            ),
        ),
        'RTMDet': dict(
            type='RTMDet',
            use_syncbn=False,
            bbox_head=dict(
                dense,
                type='RTMDetSepBNHead',
                with_objectness=False,
                anchor_generator=dict(
                    type='MlvlPointGenerator', offset=0, strides=STRIDES
                ),
                bbox_coder=dict(type='DistancePointBBoxCoder'),
                exp_on_reg=True,
                loss_cls=dict(type='QualityFocalLoss', use_sigmoid=True),
                loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
            ),
            train_cfg=dict(
                everywhere, assigner=dict(type='DynamicSoftLabelAssigner', topk=13)
            ),
        ),
        'YOLOX': dict(
            type='YOLOX',
            bbox_head=dict(dense, type='YOLOXHead', strides=STRIDES),
            train_cfg=dict(assigner=dict(type='SimOTAAssigner', center_radius=2.5)),
        ),
        'Faster R-CNN': dict(
            type='FasterRCNN',
            rpn_head=dict(
                type='RPNHead',
                in_channels=32,
                feat_channels=32,
                anchor_generator=anchors,
                loss_bbox=l1,
            ),
            roi_head=dict(
                type='StandardRoIHead',
                bbox_roi_extractor=dict(
                    type='SingleRoIExtractor',
                    roi_layer=dict(type='RoIAlign', output_size=3, sampling_ratio=1),
                    out_channels=32,
                    featmap_strides=STRIDES,
                ),
                bbox_head=dict(
                    type='Shared2FCBBoxHead',
                    in_channels=32,
                    fc_out_channels=96,
                    roi_feat_size=3,
                    num_classes=classes,
                    loss_bbox=l1,
                ),
            ),
            train_cfg=dict(
                rpn=dict(
                    everywhere,
                    assigner=assigner(0.6, 0.3, 0.3),
                    sampler=sampler(128, 0.5, False),
                ),
                rpn_proposal=proposals,
                rcnn=dict(
                    assigner=assigner(0.5, 0.5, 0.5),
                    sampler=sampler(96, 0.25, True),
                    pos_weight=-1,
                ),
            ),
            test_cfg=dict(rpn=proposals, rcnn=results),
        ),
    }
    common = dict(
        data_preprocessor=dict(IMAGENET, type='DetDataPreprocessor'),
        backbone=backbone,
        neck=dict(type='FPN', in_channels=[128, 256], out_channels=32, num_outs=2),
        test_cfg=results,
    )
    return {**common, **parts[name]}


def segmentor(classes, backbone):
    return dict(
        type='EncoderDecoder',
        data_preprocessor=dict(IMAGENET, type='SegDataPreProcessor', size_divisor=16),
        backbone=backbone,
        decode_head=dict(
            type='FPNHead',
            in_channels=[128, 256],
            in_index=[0, 1],
            feature_strides=STRIDES,
            channels=32,
            dropout_ratio=0,
            num_classes=classes,
            norm_cfg=NORM,
        ),
        test_cfg=dict(mode='whole'),
    )
