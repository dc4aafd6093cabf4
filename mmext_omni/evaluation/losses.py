"""The loss on a set, from forward passes that all ranks make together."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.dist import all_gather_object, get_dist_info
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from mmengine.utils import apply_to

from ..compat.modules import unwrapped
from ..distributed.collectives import across_ranks
from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.formats import format_of
from ..toolboxes.common.models import branches_of
from ..toolboxes.common.pipelines import transforms_of
from ..utils.errors import ConfigError
from ..utils.tensors import map_tensors


def forward_in_mode(model: BaseModel, batch: object, mode: str) -> Any:
    """Not through DDP, whose forward is a collective."""
    model = unwrapped(model)
    data = model.data_preprocessor(batch, False)
    if isinstance(data, Mapping):
        return model(**data, mode=mode)
    return model(*data, mode=mode)


class Losses:
    """A loss may call a collective, as mmdet's do, while ranks have unequal portions.

    So once a rank has run out, all ranks go through each remaining batch together,
    and only its owner counts it. What they average is then that batch's own.
    """

    def __init__(self, model: BaseModel, dataset: object) -> None:
        if branches_of(model):
            raise ConfigError(
                "compute_loss cannot give a semi-supervised model's loss, which needs "
                'the branches of a training batch. Remove it.'
            )
        self._model = model
        steps = list(transforms_of(dataset))
        self._mend = format_of(leaves(dataset)[0]).check_fit_for_loss(steps)

    def of(self, batch: object) -> Mapping[str, Any]:
        """The losses of this rank's next batch. A collective."""
        batch = copy.deepcopy(batch)  # models write into their data samples
        if self._mend is not None:
            apply_to(batch, lambda x: isinstance(x, BaseDataElement), self._mend)
        rank, world_size = get_dist_info()
        if world_size == 1 or across_ranks(1, 'sum') == world_size:
            return self._compute(batch)
        own = [map_tensors(batch, lambda tensor: tensor.cpu())]
        return dict(self._compute_together(own))[rank]

    def join_remaining_collectives(self) -> None:
        """Call when this rank has no batch left."""
        while across_ranks(0, 'sum'):
            list(self._compute_together([]))

    def _compute_together(self, own: list[object]) -> Iterator[tuple[int, Any]]:
        for rank, batches in enumerate(all_gather_object(own)):
            yield from ((rank, self._compute(batch)) for batch in batches)

    def _compute(self, batch: object) -> Mapping[str, Any]:
        losses = forward_in_mode(self._model, batch, 'loss')
        return unwrapped(self._model).parse_losses(losses)[1]
