"""A mix that takes one step an iteration, from a source drawn by weight."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..utils.errors import (
    ConfigError,
    check_choice,
    check_count,
    check_keys,
    check_positive,
    error_context,
)
from ..utils.hashing import derive_key, uniform_at
from ..utils.settings import Settings
from .amounts import Amounts, read_amounts
from .base import MIXES, Memory, Mix, RunShape, SourceShape, sum_of_passes
from .even import draw_evenly
from .share_curve import ShareCurve, read_curve


@MIXES.register_module()
class WeightedMix(Mix):
    """Each iteration is one step, from a source drawn by weight.

    Args:
        weights: Shares of the steps, by name or as a list with main first, or
            ``'size'`` for the sources' rows. Equal by default.
        temperature: Raises the weights to ``1 / temperature``.
        order: ``'random'``, or ``'even'`` to keep each source's count within one
            draw of its share.
        hold: Iterations for which a drawn source is kept. Defaults to
            ``accumulative_counts``.
        max_passes: Lowers the weight of a source that would repeat more often. One
            number for all, or a dict for some.
        schedule: ``dict(by=..., mode=..., points=[(at, weights), ...])``.

    >>> mix = WeightedMix([3, 1], order='even')
    >>> mix.bind(RunShape([SourceShape(name, 8, 4) for name in 'MA'], max_iters=8))
    >>> ''.join(name for (name,) in mix.replay(0, 8))
    'MMAMMMAM'
    """

    def __init__(
        self,
        weights: Amounts | str | None = None,
        temperature: float = 1.0,
        order: str = 'random',
        hold: int | None = None,
        max_passes: float | Mapping[str, float] | None = None,
        schedule: Settings | None = None,
    ) -> None:
        check_choice('order', order, ('random', 'even'))
        if max_passes is not None and schedule is not None:
            raise ConfigError(
                'max_passes and schedule both set the weights. Keep one of them.'
            )
        self.weights = weights
        self.temperature = check_positive('temperature', temperature)
        self.order = order
        self.hold = None if hold is None else check_count('hold', hold)
        self.max_passes = max_passes
        self.schedule = schedule

    def epoch_length(self, sources: Sequence[SourceShape]) -> int | None:
        return sum_of_passes(sources)

    def bind(self, run: RunShape) -> None:
        super().bind(run)
        self._names = run.names
        self._key = derive_key(run.seed, 'mix')
        self._hold = self.hold or run.accumulation
        shares = self.to_shares(self.weights)
        if self.max_passes is not None:
            shares = cap_shares(shares, self.max_passes, run)
        self.set_shares(shares)
        if (schedule := self.schedule) is not None:
            with error_context('schedule'):
                self._curve = read_curve(schedule, run, self.weights, self.to_shares)

    def to_shares(self, weights: Amounts | str | None) -> np.ndarray:
        """Turn ``weights``, in any form that the constructor takes, into shares."""
        if weights is None:
            weights = [1] * len(self._names)
        elif isinstance(weights, str):
            check_choice('weights, as a word,', weights, ('size',))
            weights = [_rows_of(source) for source in self.run.sources]
        values = np.array(read_amounts('weights', weights, self._names))
        # Scaled first, so that a low temperature cannot overflow.
        values = (values / values.max()) ** (1 / self.temperature)
        return values / values.sum()

    def set_shares(self, shares: Sequence[float] | np.ndarray) -> None:
        """Use ``shares`` for every later draw, in place of weights or schedule."""
        self._curve = ShareCurve([(0, np.asarray(shares))])

    def choose(self, iteration: int, memory: Memory) -> tuple[Sequence[str], Memory]:
        chosen, credit = memory or (None, None)
        if chosen is None or iteration % self._hold == 0:
            shares = self._curve.at(iteration)
            if self.order == 'even':
                chosen, credit = draw_evenly(shares, credit)
            else:
                edges = shares.cumsum()
                point = uniform_at(self._key, iteration // self._hold) * edges[-1]
                chosen = int(edges.searchsorted(point, side='right'))
        return (self._names[chosen],), (chosen, credit)

    def is_paused(self, name: str, iteration: int) -> bool:
        return not self._curve.at(iteration)[self._names.index(name)]

    def count_steps(self, start: int, stop: int, memory: Memory = None) -> int:
        return stop - start

    def count_batches(
        self, start: int, stop: int, memory: Memory = None
    ) -> Mapping[str, float]:
        return dict(zip(self._names, self._curve.total(start, stop).tolist()))


def _rows_of(source: SourceShape) -> int:
    if source.rows is None:
        raise ConfigError(
            f"weights='size' needs the rows of source {source.name!r}, which does "
            'not tell them. Give the weights as numbers.'
        )
    return source.rows


def cap_shares(
    shares: np.ndarray, max_passes: float | Mapping[str, float], run: RunShape
) -> np.ndarray:
    """Keep each source within ``max_passes``; the others fill the gap in proportion."""
    limits = _share_limits(max_passes, run)
    room = limits[shares > 0].sum()
    if room < 1 - 1e-9:
        raise ConfigError(
            f'max_passes={max_passes!r} allows {room * run.max_iters:.0f} iterations, '
            f'but the run has {run.max_iters}. Multiply it by at least '
            f'{np.ceil(100 / room) / 100:g}, or shorten the run.'
        )
    capped = np.zeros(len(shares), dtype=bool)
    result = shares
    while (over := ~capped & (result > limits)).any():
        capped |= over
        free = shares[~capped].sum()
        scale = (1 - limits[capped].sum()) / free if free else 0
        result = np.where(capped, limits, shares * scale)
    return result / result.sum()


def _share_limits(max_passes: float | Mapping[str, float], run: RunShape) -> np.ndarray:
    if not isinstance(max_passes, Mapping):
        max_passes = dict.fromkeys(run.names, max_passes)
    with error_context('max_passes'):
        check_keys('source', max_passes, run.names)
    limits = np.full(len(run.sources), np.inf)
    for index, source in enumerate(run.sources):
        if source.name not in max_passes:
            continue
        key = f'max_passes of source {source.name!r}'
        passes = check_positive(key, max_passes[source.name])
        if source.pass_length is None:
            raise ConfigError(
                f'{key} cannot hold, since it has no length. Give max_passes as a '
                'dict that leaves it out.'
            )
        limits[index] = passes * source.pass_length / run.max_iters
    return limits
