"""The tables of mmyolo, whose datasets and metrics are mmdetection's."""

from ..registry import Toolbox

TOOLBOX = Toolbox(
    'mmyolo',
    loader_rebuilding_hooks=['mmyolo.YOLOXModeSwitchHook'],
)
