"""The tables of mmdetection."""

from ..registry import Drawing, Toolbox
from . import datasets, heads, inference, metrics

TOOLBOX = Toolbox(
    'mmdet',
    is_stock=True,
    datasets=datasets.FORMATS,
    metrics=metrics.RULES,
    class_layers=heads.LAYERS,
    heads_not_remappable=['mmdet.MaskPointHead'],
    parts_with_other_classes=['rpn_head', 'semantic_head', 'reid', 'track_head'],
    text_encoders=['language_model'],
    classless_models=['RPN'],
    teacher_student_models=['mmdet.SemiBaseDetector'],
    random_resizers=['mmdet.BatchSyncRandomResize'],
    infinite_samplers=['mmdet.MultiSourceSampler'],
    fixed_size_batch_samplers=['AspectRatioBatchSampler'],
    image_input=inference.DetectorInput(),
    plain_resizes=[
        *('mmcv.Resize', 'mmdet.Resize', 'mmdet.FixScaleResize'),
        *('mmcv.Pad', 'mmdet.Pad'),
    ],
    drawing=Drawing('DetLocalVisualizer', 'DetVisualizationHook', 'draw'),
    picture_folders={
        'mmdet.DetVisualizationHook': 'test_out_dir',
        'mmdet.TrackVisualizationHook': 'test_out_dir',
    },
    class_check_hooks=['mmdet.NumClassCheckHook'],
    averaging_hooks=['mmdet.MeanTeacherHook'],
)
