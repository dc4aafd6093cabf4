"""The tables of mmyolo, whose datasets and metrics are mmdetection's."""

from ..mmdet.inference import DetectorInput
from ..registry import Drawing, Toolbox

TOOLBOX = Toolbox(
    'mmyolo',
    image_input=DetectorInput(),
    drawing=Drawing('mmdet.DetLocalVisualizer', 'mmdet.DetVisualizationHook', 'draw'),
    mode_switch_hooks=['mmyolo.YOLOXModeSwitchHook'],
    rate_formula_hooks=['mmyolo.YOLOv5ParamSchedulerHook'],
)
