"""One step an iteration, from a source drawn by weight."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import ConfigError, blame, check_choice, check_count, check_positive
from ..hashing import derive_key, uniform_at
from ..settings import Settings
from .amounts import Amounts, read_amounts
from .base import MIXES, Memory, Mix, RunShape, SourceShape, sum_of_passes
from .caps import cap_shares
from .curve import ShareCurve, read_curve
from .even import draw_evenly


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
            with blame('schedule'):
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
