"""What is known of the OpenMMLab toolboxes, none of which is imported.

Each toolbox is one package here, whose ``__init__.py`` fills in a ``Toolbox``. To add
one, write such a package and list it below. Users register their own in the same way.
``common/`` has the types of the tables' rows, and the code that reads the tables.
"""

from . import mmaction, mmdet, mmpose, mmpretrain, mmseg, mmyolo
from .common.formats import DatasetFormat, LabelList, Masks, NamesInFiles
from .common.heads import ClassLayer
from .common.metrics import MetricRules, ScoresOwnFiles
from .registry import Drawing, Toolbox, register_toolbox

__all__ = [
    'ClassLayer',
    'DatasetFormat',
    'Drawing',
    'LabelList',
    'Masks',
    'MetricRules',
    'NamesInFiles',
    'ScoresOwnFiles',
    'Toolbox',
    'register_toolbox',
]

for _package in (mmaction, mmdet, mmpose, mmpretrain, mmseg, mmyolo):
    register_toolbox(_package.TOOLBOX)
