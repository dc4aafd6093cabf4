"""How mmaction2's datasets number their classes."""

from __future__ import annotations

from typing import Any

from ..common.formats import LabelList
from ..common.renumbering import Renumbering


class Videos(LabelList):
    """Videos, labelled by number. Under ``multi_class`` labels become a one-hot."""

    key = 'label'
    loaders = ('mmaction.VideoDataset', 'mmaction.RawframeDataset')

    def is_multi_label(self, dataset: Any) -> bool:
        return dataset.multi_class

    def renumber(self, dataset: Any, renumbering: Renumbering, scored: bool) -> None:
        super().renumber(dataset, renumbering, scored)
        dataset.num_classes = len(renumbering.names)


FORMATS = {'mmaction.BaseActionDataset': Videos()}
