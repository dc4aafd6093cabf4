"""The sources' shares, as a function of the iteration."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..utils.errors import ConfigError, check_choice, check_keys, is_number
from .base import RunShape


class ShareCurve:
    """Shares that jump to, or move in a line between, points of (iteration, shares).

    The first point is at iteration 0. The last point's shares hold from there on.
    """

    def __init__(
        self, points: Sequence[tuple[float, np.ndarray]], linear: bool = False
    ) -> None:
        self._starts = [at for at, _ in points]
        self._shares = [shares for _, shares in points]
        self._linear = linear

    def at(self, iteration: float) -> np.ndarray:
        """Return the shares at ``iteration``."""
        index = bisect_right(self._starts, iteration) - 1
        if not self._linear or index + 1 == len(self._starts):
            return self._shares[index]
        start, stop = self._starts[index : index + 2]
        progress = (iteration - start) / (stop - start)
        return (1 - progress) * self._shares[index] + progress * self._shares[index + 1]

    def total(self, start: int, stop: int) -> np.ndarray:
        """Sum the shares over iterations ``start`` to ``stop``."""
        inner = (math.ceil(at) for at in self._starts if start < at < stop)
        edges = sorted({start, stop, *inner})
        total = np.zeros_like(self._shares[0])
        for first, last in zip(edges, edges[1:]):
            total += (last - first) * self.at((first + last - 1) / 2)
        return total


def read_curve(
    schedule: object,
    run: RunShape,
    weights: object,
    to_shares: Callable[[Any], np.ndarray],
) -> ShareCurve:
    """Build the curve of a ``schedule``. ``weights`` hold until its first point."""
    if not isinstance(schedule, Mapping):
        raise ConfigError(f'give dict(by=..., mode=..., points=...), not {schedule!r}.')
    check_keys('key', schedule, ('by', 'mode', 'points'))
    by, mode = schedule.get('by', 'iter'), schedule.get('mode', 'stage')
    units = dict(iter=1, epoch=run.epoch_length, fraction=run.max_iters)
    check_choice('by', by, units)
    check_choice('mode', mode, ('stage', 'linear'))
    unit = units[by]
    if unit is None:
        raise ConfigError(
            "by='epoch' needs the loop's epoch_length, since a source has no length."
        )

    # Rounded, or the fraction 0.07 of 100 iterations would start at the 8th.
    points = [
        (round(at * unit, 6), to_shares(point_weights))
        for at, point_weights in _read_points(schedule.get('points'), by)
    ]
    if points[0][0] > 0:
        points.insert(0, (0, to_shares(weights)))
    elif weights is not None:
        raise ConfigError(
            f'its point at 0 leaves weights={weights!r} unused. Remove one of them.'
        )
    return ShareCurve(points, linear=mode == 'linear')


def _read_points(points: Any, by: str) -> Sequence[tuple[float, Any]]:
    sequence = (list, tuple)
    if not (
        isinstance(points, sequence)
        and points
        and all(isinstance(point, sequence) and len(point) == 2 for point in points)
    ):
        raise ConfigError(f'points must be a list of (at, weights), but is {points!r}.')
    places = [at for at, _ in points]
    are_valid = all(is_number(at) and at >= 0 for at in places)
    if not are_valid or any(a >= b for a, b in zip(places, places[1:])):
        raise ConfigError(f'points are at {places}. Give rising numbers, from 0 up.')
    if by == 'fraction' and places[-1] > 1:
        raise ConfigError(
            f"a point is at {places[-1]}, but by='fraction' runs from 0 to 1."
        )
    return points
