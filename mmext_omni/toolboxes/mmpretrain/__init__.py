"""The tables of mmpretrain."""

from ..registry import Drawing, Toolbox
from . import datasets, heads, metrics

TOOLBOX = Toolbox(
    'mmpretrain',
    is_stock=True,
    datasets=datasets.FORMATS,
    metrics=metrics.RULES,
    class_layers=heads.LAYERS,
    classifier_backbones=['AlexNet', 'LeNet5', 'VGG'],
    drawing=Drawing('UniversalVisualizer', 'VisualizationHook', 'enable'),
    picture_folders={'mmpretrain.VisualizationHook': 'out_dir'},
    class_check_hooks=['mmpretrain.ClassNumCheckHook'],
    bare_model_calls={'mmpretrain.PreciseBNHook': '_perform_precise_bn'},
)
