"""``Renumbering``, a table of new labels, and checks for what it would miss."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from ...utils.errors import ConfigError

DROPPED = -1
#: The value of pixels that count for nothing, unless a config says otherwise.
DEFAULT_VOID = 255
_LABEL_KEY = re.compile('label|class|categor|cat_id|sem_seg|panoptic')


@dataclass(frozen=True)
class Renumbering:
    """New labels for old ones.

    Args:
        table: The new label of each old label, or ``DROPPED``.
        names: The name of each new label.
        void: What a dropped or void pixel becomes. ``None`` leaves masks alone.
        stuff: How many of ``names``, at their end, are panoptic stuff.
    """

    table: tuple[int, ...]
    names: tuple[str, ...]
    void: int | None = None
    stuff: int = 0

    @property
    def keeps_numbers(self) -> bool:
        """Whether every label keeps its number."""
        return self.table == tuple(range(len(self.table)))

    @property
    def things(self) -> tuple[str, ...]:
        """The names that are not stuff."""
        return self.names[: len(self.names) - self.stuff]

    def of(self, label: Any) -> int:
        """Return the new label for an old ``label``."""
        if not 0 <= label < len(self.table):
            raise ConfigError(
                f'it has the label {label}, but names only {len(self.table)} classes. '
                'Give its dataset a name for each number, in '
                'metainfo=dict(classes=...).'
            )
        return self.table[label]


def check_mask_values(
    mask: np.ndarray, count: int, voids: Collection[int], path: str = 'a mask'
) -> None:
    """Refuse a mask with a value that is neither one of ``count`` labels nor void."""
    is_stray = (mask >= count) | (mask < 0)
    for void in voids:
        is_stray &= mask != void
    if is_stray.any():
        value = int(mask[is_stray].max())
        message = (
            f'{path} has pixels that load as {value}, but its {count} classes are '
            f'numbered 0 to {count - 1}. Give its dataset a name for each value in '
            f'metainfo=dict(classes=...), or ignore_index={value} if that is void.'
        )
        if value == count:
            message += (
                ' If 0 is void and the classes start at 1, give it '
                'reduce_zero_label=True.'
            )
        raise ConfigError(message)


def refuse_unknown_fields(
    fields: Iterable[tuple[str, object]], known: Collection[str]
) -> None:
    """Refuse a field that may hold class numbers, and that nothing would renumber."""
    for key, value in fields:
        if key not in known and _LABEL_KEY.search(str(key)) and _has_numbers(value):
            raise ConfigError(
                f"its classes are not numbered as the model's, and its field {key!r} "
                'may hold class numbers in a form that is not known here. Number its '
                "annotations as the model does, and say labels='own'."
            )


def _has_numbers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_has_numbers, value[:1]))
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return True
    if hasattr(value, 'values'):  # a dict, or a part of a data sample
        return any(map(_has_numbers, value.values()))
    return isinstance(value, Real) and not isinstance(value, bool)
