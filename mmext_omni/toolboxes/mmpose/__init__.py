"""The tables of mmpose."""

from ..registry import Drawing, Toolbox
from . import datasets, heads, inference, metrics

TOOLBOX = Toolbox(
    'mmpose',
    is_stock=True,
    datasets=datasets.FORMATS,
    metrics=metrics.RULES,
    class_layers=heads.LAYERS,
    heads_not_remappable=heads.ENTANGLED,
    classless_models=['PoseLifter'],
    random_resizers=['mmpose.BatchSyncRandomResize'],
    infinite_samplers=['mmpose.MultiSourceSampler'],
    image_input=inference.PoseInput(),
    drawing=Drawing(
        'PoseLocalVisualizer',
        'PoseVisualizationHook',
        'enable',
        metainfo_method='set_dataset_meta',
    ),
    picture_folders={
        'mmpose.PoseVisualizationHook': 'out_dir',
        'mmpose.BadCaseAnalysisHook': 'out_dir',
    },
    mode_switch_hooks=['mmpose.YOLOXPoseModeSwitchHook', 'mmpose.RTMOModeSwitchHook'],
)
