"""How mmseg's datasets number their classes."""

from __future__ import annotations

from ..common.formats import Masks


class SegMasks(Masks):
    """Only the config, or the dataset's type, says what the numbers stand for."""

    loaders = ('mmseg.BaseSegDataset', 'mmseg.BaseCDDataset')


FORMATS = dict.fromkeys(SegMasks.loaders, SegMasks())
