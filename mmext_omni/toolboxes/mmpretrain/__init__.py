"""The tables of mmpretrain."""

from ..common.inference import ImageInput
from ..registry import Drawing, Toolbox
from . import datasets, heads, metrics

TOOLBOX = Toolbox(
    'mmpretrain',
    is_stock=True,
    datasets=datasets.FORMATS,
    metrics=metrics.RULES,
    class_layers=heads.LAYERS,
    classifier_backbones=['AlexNet', 'LeNet5', 'VGG'],
    image_input=ImageInput(),
    plain_resizes=['mmpretrain.ResizeEdge'],
    drawing=Drawing(
        'UniversalVisualizer', 'VisualizationHook', 'enable', 'visualize_cls'
    ),
    picture_folders={'mmpretrain.VisualizationHook': 'out_dir'},
    class_check_hooks=['mmpretrain.ClassNumCheckHook'],
    bare_model_calls={'mmpretrain.PreciseBNHook': '_perform_precise_bn'},
)
