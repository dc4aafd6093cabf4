"""The tables of mmsegmentation."""

from ..registry import Drawing, Toolbox
from . import datasets, heads, inference, metrics

TOOLBOX = Toolbox(
    'mmseg',
    is_stock=True,
    datasets=datasets.FORMATS,
    metrics=metrics.RULES,
    class_layers=heads.LAYERS,
    heads_not_remappable=['mmseg.PointHead', 'mmseg.SegmenterMaskTransformerHead'],
    parts_with_other_classes=['STDCHead'],
    text_encoders=['text_encoder'],
    image_input=inference.SegmentorInput(),
    plain_resizes=['mmseg.Resize'],
    drawing=Drawing('SegLocalVisualizer', 'SegVisualizationHook', 'draw'),
)
