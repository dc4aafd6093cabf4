"""Keeps other sources out of the running statistics of one source's BatchNorm layers.

In training a batch is normalised by its own mean and variance, whatever its source.
A running average over unlike sources fits none of them, so evaluation would suffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.modules import copies_of, copy_all, norm_layers
from ..utils.settings import Settings

#: After so many steps without its owner, a layer follows whichever source reaches it.
#: Statistics from that long ago would no longer fit the weights.
OWNERSHIP_STEPS = 1000


class NormStatistics:
    """Gives each layer to the first of ``sources`` that has recently run through it.

    Args:
        model: The model, without its wrapper.
        sources: The sources' names, in order of precedence.
    """

    def __init__(self, model: nn.Module, sources: Sequence[str]) -> None:
        self._layers = norm_layers(model) if len(sources) > 1 else {}
        self._precedence = {name: place for place, name in enumerate(sources)}
        #: By a layer's path, the source that owns it and the step of its last update.
        self._owners: dict[str, tuple[str, int]] = {}

    @property
    def has_layers(self) -> bool:
        """Whether there are any layers to guard."""
        return bool(self._layers)

    def release(self, is_paused: Callable[[str], bool]) -> None:
        """Free the layers whose owners the mix has switched off."""
        owners = {owner for owner, _ in self._owners.values()}
        if paused := set(filter(is_paused, owners)):
            self._owners = {k: v for k, v in self._owners.items() if v[0] not in paused}

    @contextmanager
    def guarding(self, source: str, step: int) -> Iterator[None]:
        """Undo what ``source`` does to other sources' layers in a ``with`` block."""
        foreign, free = [], {}
        for path, layer in self._layers.items():
            if self._is_foreign(path, source, step):
                foreign += layer.buffers(recurse=False)
            else:
                free[path] = layer
        kept = copies_of(foreign)
        counts = _batch_counts(free)
        yield
        copy_all(foreign, kept)
        for path, before, after in zip(free, counts, _batch_counts(free)):
            if after != before:
                self._owners[path] = source, step

    def _is_foreign(self, path: str, source: str, step: int) -> bool:
        owner, last_step = self._owners.get(path, (source, step))
        precedes = self._precedence[owner] < self._precedence[source]
        return precedes and step - last_step <= OWNERSHIP_STEPS

    def state_dict(self) -> dict[str, Any]:
        return dict(self._owners)

    def load_state_dict(self, state: Settings | None) -> None:
        self._owners = {
            path: (owner, step)
            for path, (owner, step) in (state or {}).items()
            if owner in self._precedence
        }


def _batch_counts(layers: dict[str, Any]) -> list[int]:
    counters: list[Tensor] = [layer.num_batches_tracked for layer in layers.values()]
    return torch.stack(counters).flatten().tolist() if counters else []
