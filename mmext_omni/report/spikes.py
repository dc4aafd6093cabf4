"""Finds the steps whose loss stands far above that of their source's steps before."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..state.train_history import TrainHistory, replay_command

#: A spike is at least this many times the usual highest loss of a stretch.
_LEAST_RATIO = 2
#: That is the median of up to so many stretches before.
_MOST_BEFORE = 10
_MOST_FOR_A_SOURCE = 3


class Spike(NamedTuple):
    """One step's loss, which is infinite here if it was not finite."""

    source: str
    iteration: int
    rank: int
    loss: float
    ratio: float
    #: The command that draws its batch.
    command: str


def largest_spikes(histories: Sequence[tuple[TrainHistory, float]]) -> list[Spike]:
    """Return each source's largest, from jobs' histories and their last iterations."""
    by_source = defaultdict(list)
    for rank in sorted({rank for history, _ in histories for rank in history.ranks}):
        for spike in _spikes_on(rank, histories):
            by_source[spike.source].append(spike)
    return [spike for spikes in by_source.values() for spike in _largest(spikes)]


def _largest(spikes: Iterable[Spike]) -> list[Spike]:
    by_iteration: dict[int, Spike] = {}
    for spike in sorted(spikes, key=lambda one: (-one.ratio, one.iteration)):
        by_iteration.setdefault(spike.iteration, spike)
    return list(by_iteration.values())[:_MOST_FOR_A_SOURCE]


def _spikes_on(
    rank: int, histories: Sequence[tuple[TrainHistory, float]]
) -> Iterator[Spike]:
    before: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_MOST_BEFORE))
    for history, stop in histories:
        for stretch in history.stretches(rank):
            for source, (_, highest, at) in stretch.losses.items():
                if at > stop:
                    continue
                earlier, loss, ratio = before[source], math.inf, math.inf
                if highest is not None:
                    usual = statistics.median(earlier) if earlier else 0
                    loss, ratio = highest, highest / usual if usual > 0 else 0
                    earlier.append(highest)
                if ratio >= _LEAST_RATIO:
                    command = replay_command(history.folder, history.header.config, at)
                    yield Spike(source, at, rank, loss, ratio, command)
