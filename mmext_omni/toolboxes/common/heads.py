"""The type of the rows in the toolboxes' tables of classifier layers."""

from __future__ import annotations

import re
from typing import NamedTuple


class ClassLayer(NamedTuple):
    """A layer whose weights have rows for each class.

    The layer has ``anchors x (before + classes x width + after)`` rows. ``after`` is a
    background, where the head has one.

    Args:
        pattern: A regular expression for the end of the layer's dotted path.
        block: The head's attribute that has the rows of one anchor, if it has anchors.
        before: The rows of an anchor that precede the classes.
        widths: The possible rows of one class. A box takes 4.
        among: ``'things'``, ``'stuff'`` or ``'all'``, for a panoptic model.
    """

    pattern: str
    block: str | None = None
    before: int = 0
    widths: tuple[int, ...] = (1,)
    among: str = 'things'

    def matches(self, path: str) -> bool:
        """Return whether the layer at a dotted path is of this kind."""
        return bool(re.search(rf'(^|\.)({self.pattern})$', path))
