"""Carries the rows of a checkpoint's classifier over to a model with other classes."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..toolboxes.common.heads import ClassLayer
from ..toolboxes.registry import all_rows, is_listed


class Names(NamedTuple):
    """A model's classes, of which the last ``stuff`` are panoptic stuff."""

    names: Sequence[str]
    stuff: int = 0

    def among(self, part: str) -> Sequence[str]:
        """Return the ``'things'``, the ``'stuff'``, or ``'all'``."""
        things = len(self.names) - self.stuff
        parts = dict(things=self.names[:things], stuff=self.names[things:])
        return parts.get(part, self.names)


class _Rows(NamedTuple):
    """The numbers of a layer's rows."""

    #: The classes' rows, by anchor, class, and place within the class.
    of_classes: Tensor
    #: The rows of the box, the objectness or the background, by anchor.
    others: Tensor


class ClassRows:
    """The tensors of a model that have rows for its classes, beside a checkpoint's.

    Args:
        model: One task's model.
        state: The checkpoint's weights, which ``carry_over`` changes.
        prefix: The prefix of the model's keys in ``state``.
        old, new: The classes of the checkpoint, and of the model.
    """

    def __init__(
        self,
        model: nn.Module,
        state: MutableMapping[str, Any],
        prefix: str,
        old: Names,
        new: Names,
    ) -> None:
        self._model, self._state, self._prefix = model, state, prefix
        self._old, self._new = old, new
        self._found = dict(self._find())

    @property
    def keys(self) -> list[str]:
        """The model's keys of the tensors that have rows for classes."""
        return list(self._found)

    @property
    def is_complete(self) -> bool:
        """Whether the tensors found are, as far as is known, all that has classes."""
        is_entangled = any(
            is_listed('heads_not_remappable', module)
            for module in self._model.modules()
        )
        stored = (
            (self._state.get(self._prefix + k), v)
            for k, v in self._model.state_dict().items()
            if k not in self._found
        )
        all_fit = all(
            old is None or getattr(old, 'shape', None) == getattr(new, 'shape', None)
            for old, new in stored
        )
        return bool(self._found) and all_fit and not is_entangled

    def carry_over(self) -> None:
        """Put each stored row at its class's place.

        A new class keeps the model's row.
        """
        tensors = self._model.state_dict()
        for key, (layer, old_rows, new_rows) in self._found.items():
            stored = self._state[self._prefix + key]
            rows = tensors[key].detach().to(stored.device, stored.dtype, copy=True)
            old, new = _common(
                self._old.among(layer.among), self._new.among(layer.among)
            )
            rows[new_rows.of_classes[:, new]] = stored[old_rows.of_classes[:, old]]
            rows[new_rows.others] = stored[old_rows.others]
            self._state[self._prefix + key] = rows

    def _find(self) -> Iterator[tuple[str, tuple[ClassLayer, _Rows, _Rows]]]:
        for key, tensor in self._model.state_dict().items():
            path = key.rpartition('.')[0]
            stored = self._state.get(self._prefix + key)
            if not isinstance(stored, Tensor) or not stored.ndim:
                continue
            if stored.shape[1:] != tensor.shape[1:]:
                continue
            is_other = set(path.split('.')[:-1]) & set(
                all_rows('parts_with_other_classes')
            )
            for layer in all_rows('class_layers'):
                if not layer.matches(path) or (is_other and layer.among != 'stuff'):
                    continue
                if pair := self._fit(layer, path, len(stored), len(tensor)):
                    yield key, (layer, *pair)
                    break

    def _fit(
        self, layer: ClassLayer, path: str, old_rows: int, new_rows: int
    ) -> tuple[_Rows, _Rows] | None:
        """Find the layout that explains both the old and the new number of rows."""
        old, new = len(self._old.among(layer.among)), len(self._new.among(layer.among))
        block = self._rows_of_an_anchor(layer, path) or new_rows
        anchors = new_rows // block
        if not old or not new:
            return None
        for width in layer.widths:
            after = block - layer.before - new * width
            most_after = 2 if layer.widths == (1,) else 0  # Seesaw has two
            old_block = layer.before + old * width + after
            fits = old_rows == anchors * old_block and new_rows == anchors * block
            if fits and 0 <= after <= most_after:
                return (
                    _layout(anchors, layer.before, old, width, after),
                    _layout(anchors, layer.before, new, width, after),
                )
        return None

    def _rows_of_an_anchor(self, layer: ClassLayer, path: str) -> int | None:
        while layer.block and path:
            path = path.rpartition('.')[0]
            if rows := getattr(self._model.get_submodule(path), layer.block, None):
                return rows
        return None


def _layout(anchors: int, before: int, count: int, width: int, after: int) -> _Rows:
    end = before + count * width
    rows = torch.arange(anchors * (end + after)).view(anchors, -1)
    others = torch.cat([rows[:, :before], rows[:, end:]], dim=1)
    return _Rows(rows[:, before:end].reshape(anchors, count, width), others)


def _common(old: Sequence[str], new: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the places, in each list, of the names that both have.

    Equal names pair up in their order, since ImageNet has some twice.

    >>> _common('abca', 'caxa')
    ([2, 0, 3], [0, 1, 3])
    """
    places: dict[str, list[int]] = {}
    for place, name in enumerate(old):
        places.setdefault(name, []).append(place)
    pairs = [(places[name].pop(0), n) for n, name in enumerate(new) if places.get(name)]
    return [place for place, _ in pairs], [place for _, place in pairs]
