"""How mmseg's datasets number their classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..common.formats import Masks
from ..common.pipelines import find_target_step


class SegMasks(Masks):
    """mmseg's masks. Only the config, or the dataset's type, names their values."""

    loaders = ('mmseg.BaseSegDataset', 'mmseg.BaseCDDataset')

    def check_fit_for_loss(self, steps: Sequence[Any]) -> None:
        find_target_step('LoadAnnotations', steps, 'PackSegInputs')


FORMATS = dict.fromkeys(SegMasks.loaders, SegMasks())
