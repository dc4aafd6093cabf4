"""From what probes have measured to the weights of ``AutoMix``.

One probe is mostly noise, and once a small target is memorised a few steps on a wrong
source undo much. So a source comes in only on strong evidence, and stays on weak.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

#: What is left of a measurement after each later one.
_KEPT = 0.9
#: To come in, a source passes this part of the target's agreement with itself, by so
#: many standard errors.
_LEAST_PART, _ERRORS_TO_ENTER = 0.1, 2
#: With fewer changes from one probe to the next, the noise is not known.
_LEAST_CHANGES = 5
#: The helpers' weights add up to at most the first, plus the second times the target's
#: agreement with itself: the more its batches repeat each other, the less each adds.
_LEAST_ROOM, _ROOM_BY_REPETITION = 0.1, 3
#: An untrained head agrees with nothing, so a source that has one always gets this.
OWN_HEAD_WEIGHT = 0.1


class ProbeResult(NamedTuple):
    """One round of probes. A source without a finite gradient is in neither part."""

    #: From -1 to 1. The target's is with a second batch of its own.
    agreements: Mapping[str, float]
    #: The sources that reach parameters which the target does not.
    with_own_head: Collection[str] = ()


#: A fading sum of values, of their weights, and of the squares of those.
_Sums = tuple[float, float, float]


@dataclass(frozen=True)
class Evidence:
    """All readings so far, in plain values."""

    sums: dict[str, _Sums] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)
    #: Half the squared changes of all sources from probe to probe, and their count.
    #: Unlike the spread about a mean, that is blind to a trend.
    changes: tuple[float, float] = (0.0, 0.0)
    admitted: list[str] = field(default_factory=list)
    with_own_head: list[str] = field(default_factory=list)

    def after(self, reading: ProbeResult, target: str) -> Evidence:
        """With one more ``reading``."""
        sums, new = dict(self.sums), reading.agreements
        for name, value in new.items():
            total, mass, squares = sums.get(name, (0, 0, 0))
            sums[name] = _KEPT * total + value, _KEPT * mass + 1, _KEPT**2 * squares + 1
        steps = [new[n] - self.last[n] for n in new if n != target and n in self.last]
        total, count = self.changes
        total, count = _KEPT * total + sum(s * s for s in steps) / 2, _KEPT * count
        heads = [name for name in self.with_own_head if name not in new]
        updated = Evidence(
            sums,
            {**self.last, **new},
            (total, count + len(steps)) if steps else self.changes,
            self.admitted,
            sorted([*heads, *reading.with_own_head]),
        )
        others = (name for name in sums if name != target)
        return replace(
            updated, admitted=[n for n in others if updated._fits(n, target)]
        )

    def agreement(self, name: str) -> float:
        """The mean of a source's readings, in which the recent ones count most."""
        total, mass, _ = self.sums.get(name, (0, 1, 0))
        return total / mass

    def weights(self, target: str, candidates: Collection[str]) -> dict[str, float]:
        """Those of ``candidates``, beside the target's 1."""
        means = {n: self.agreement(n) for n in candidates if n in self.admitted}
        best = max(means.values(), default=0)
        claims = {
            name: mean / max(mean, self._error(name)) * (mean / best) ** 2
            for name, mean in means.items()
        }
        room = _LEAST_ROOM + _ROOM_BY_REPETITION * max(self.agreement(target), 0)
        scale = room / max(sum(claims.values()), 1)
        floors = dict.fromkeys(self.with_own_head, OWN_HEAD_WEIGHT)
        return {n: max(scale * claims.get(n, 0), floors.get(n, 0)) for n in candidates}

    def _fits(self, name: str, target: str) -> bool:
        if name in self.admitted:
            return self.agreement(name) > 0
        bar = _LEAST_PART * max(self.agreement(target), 0)
        return self.changes[1] >= _LEAST_CHANGES and (
            self.agreement(name) > bar + _ERRORS_TO_ENTER * self._error(name)
        )

    def _error(self, name: str) -> float:
        """The standard error of ``agreement``."""
        (total, count), (_, mass, squares) = self.changes, self.sums[name]
        return math.sqrt(total / count * squares) / mass
