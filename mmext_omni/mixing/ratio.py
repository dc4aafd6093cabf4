"""A mix with a fixed pattern of steps around main's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..utils.errors import ConfigError
from .amounts import Amounts, read_amounts
from .base import MIXES, Memory, Mix, RunShape

#: An iteration's steps are planned, and their logs kept, all at once.
MOST_STEPS = 100_000


@MIXES.register_module()
class RatioMix(Mix):
    """Every iteration is a step of main; every ``ratio[main]``-th adds the others.

    Args:
        ratio: Whole numbers of steps, by name or as a list with main first.
            All ones by default.

    >>> from mmext_omni.mixing import SourceShape
    >>> mix = RatioMix([2, 1, 1, 1])
    >>> mix.bind(RunShape([SourceShape(name, 8, 4) for name in 'MABC'], max_iters=4))
    >>> [''.join(names) for names in mix.replay(0, 4)]
    ['MABC', 'M', 'MABC', 'M']
    """

    main_leads = True

    def __init__(self, ratio: Amounts | None = None) -> None:
        self.ratio = ratio

    def bind(self, run: RunShape) -> None:
        super().bind(run)
        names = run.names
        main, *others = names
        ratio = [1] * len(names) if self.ratio is None else self.ratio
        counts = dict(zip(names, read_amounts('ratio', ratio, names)))
        for name, count in counts.items():
            if not count.is_integer() or (name == main and count == 0):
                raise ConfigError(
                    f'ratio is {count:g} for source {name!r}. It counts steps: give '
                    f'whole numbers, at least 1 for {main!r}, or use WeightedMix.'
                )
        self._period = int(counts[main])
        self._others = {name: int(counts[name]) for name in others}
        steps = 1 + sum(self._others.values())
        if steps > MOST_STEPS:
            raise ConfigError(
                f'ratio={self.ratio!r} makes an iteration of {steps:,} steps, and the '
                f'limit is {MOST_STEPS:,}. Give smaller numbers, or use WeightedMix.'
            )
        self._main_only = (main,)
        self._all_steps = (main, *(n for n in others for _ in range(self._others[n])))

    def choose(self, iteration: int, memory: Memory) -> tuple[Sequence[str], Memory]:
        names = self._main_only if iteration % self._period else self._all_steps
        return names, None

    def count_steps(self, start: int, stop: int, memory: Memory = None) -> int:
        return sum(self.count_batches(start, stop).values())

    def count_batches(
        self, start: int, stop: int, memory: Memory = None
    ) -> Mapping[str, int]:
        first_round = start + (-start) % self._period
        rounds = len(range(first_round, stop, self._period))
        others = {name: rounds * count for name, count in self._others.items()}
        return {self._main_only[0]: stop - start, **others}
