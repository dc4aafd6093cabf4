"""Interleaves sources so that each stays within one draw of its share.

This is Tijdeman's solution to the chairman assignment problem. A source earns its
share as credit at every draw, and pays 1 when it is drawn.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def draw_evenly(
    shares: np.ndarray, credit: Sequence[float] | None
) -> tuple[int, list[float]]:
    """Return the index of the source to draw, and every source's credit after it."""
    active = shares > 0
    if credit is None or np.asarray(credit)[~active].any():
        # A source that was switched off can neither spend nor repay its credit.
        credit = [0.0] * len(shares)
    earned = shares + credit
    margin = 1 / max(2 * active.sum() - 2, 2)
    ready = np.flatnonzero(active & (earned >= min(margin, earned[active].max())))
    with np.errstate(over='ignore'):
        draws_until_overdue = (1 - margin - earned[ready]) / shares[ready]
    chosen = int(ready[draws_until_overdue.argmin()])
    earned[chosen] -= 1
    return chosen, earned.tolist()
