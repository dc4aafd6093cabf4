"""Computes the loss on a set, in forward passes that all ranks make together."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from mmengine.dist import all_gather_object, get_dist_info
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from mmengine.utils import apply_to

from ..compat.modules import unwrapped
from ..distributed.collectives import across_ranks
from ..extension import LOSS_ADAPTERS
from ..labels.building import BuiltDataset
from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.formats import format_of
from ..toolboxes.common.models import branches_of
from ..toolboxes.common.pipelines import transforms_of
from ..utils.errors import ConfigError
from ..utils.tensors import map_tensors


def forward_in_mode(model: BaseModel, batch: object, mode: str) -> Any:
    """Preprocess ``batch``, and run the model on it in ``mode``.

    It bypasses DDP, whose forward is a collective.
    """
    model = unwrapped(model)
    data = model.data_preprocessor(batch, False)
    if isinstance(data, Mapping):
        return model(**data, mode=mode)
    return model(*data, mode=mode)


class Losses:
    """Computes each batch's losses, even if some ranks have fewer batches.

    A loss may call a collective, as mmdet's do. So once a rank has run out, all ranks
    go through each remaining batch together, and only its owner counts it. An average
    over the ranks is then that batch's own value.

    Args:
        model: The Runner's model.
        task_model: The model of the set's task.
        built: The set's dataset.
    """

    def __init__(
        self, model: BaseModel, task_model: BaseModel, built: BuiltDataset
    ) -> None:
        if branches_of(task_model):
            raise ConfigError(
                "compute_loss cannot give a semi-supervised model's loss, which needs "
                'the branches of a training batch. Remove it.'
            )
        self._model = model
        format, steps = (
            format_of(leaves(built.dataset)[0]),
            transforms_of(built.dataset),
        )
        self._fix_sample = format.check_fit_for_loss(list(steps))
        self._contexts = [
            adapter.for_set(task_model, built) for adapter in LOSS_ADAPTERS
        ]

    def of(self, batch: object) -> Mapping[str, Any]:
        """Return the losses of this rank's next batch. A collective."""
        batch = copy.deepcopy(batch)  # models write into their data samples
        if self._fix_sample is not None:
            apply_to(
                batch, lambda item: isinstance(item, BaseDataElement), self._fix_sample
            )
        rank, world_size = get_dist_info()
        if world_size == 1 or across_ranks(1, 'sum') == world_size:
            return self._compute(batch)
        local_batches = [map_tensors(batch, lambda tensor: tensor.cpu())]
        return dict(self._compute_together(local_batches))[rank]

    def join_remaining_collectives(self) -> None:
        """Join the other ranks' remaining batches, once this rank has run out."""
        while across_ranks(0, 'sum'):
            list(self._compute_together([]))

    def _compute_together(
        self, local_batches: list[object]
    ) -> Iterator[tuple[int, Any]]:
        for rank, batches in enumerate(all_gather_object(local_batches)):
            for batch in batches:
                yield rank, self._compute(batch)

    def _compute(self, batch: object) -> Mapping[str, Any]:
        with ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context())
            losses = forward_in_mode(self._model, batch, 'loss')
        return unwrapped(self._model).parse_losses(losses)[1]
