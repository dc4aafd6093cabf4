"""Turns what the probes have measured into the weights of ``AutoMix``.

One probe is mostly noise, and once a small target is memorised a few steps on a wrong
source undo much. So a source comes in only on strong evidence, and stays on weak.

In a large pretrained model, all agreements soon fade to noise, and even the target's
own is a few hundredths. So the first rounds also decide whether a source is *like* the
target: more data of the same kind, which is worth reading as often as the target is.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

#: The factor by which a measurement fades with each later measurement.
_DECAY = 0.9
#: To be admitted, a source's agreement must exceed this fraction of the target's
#: agreement with itself, by ``_ERRORS_TO_ENTER`` standard errors.
_ENTRY_FRACTION = 0.1
_ERRORS_TO_ENTER = 2
#: With fewer changes from one probe to the next, the noise is not known.
_MIN_CHANGES = 5
#: The helpers' weights add up to at most ``_BASE_WEIGHT_CAP``, plus
#: ``_CAP_PER_SELF_AGREEMENT`` times the target's agreement with itself: the more the
#: target's batches repeat each other, the less each of them adds.
_BASE_WEIGHT_CAP = 0.1
_CAP_PER_SELF_AGREEMENT = 3
#: A round of probes follows each of this many first iterations: nothing is memorised
#: yet, so those tell most.
FIRST_ROUNDS = 8
#: In each of those, a like source reaches this fraction of the target's median.
_LIKE_FRACTION = 0.6
#: It stays like, unless its agreement falls below 0 by so many standard errors.
_ERRORS_TO_LEAVE = 3
#: The like sources' weights add up to at most this.
_LIKE_WEIGHT_CAP = 3
#: An untrained head agrees with nothing, so a source that has a head of its own always
#: gets at least this weight.
OWN_HEAD_WEIGHT = 0.1


class ProbeResult(NamedTuple):
    """One round of probes. A source without a finite gradient is in neither field."""

    #: By source, from -1 to 1. The target is compared with a second batch of its own.
    agreements: Mapping[str, float]
    #: The sources that train parameters, or classes, which the target does not.
    with_own_head: Collection[str] = ()


#: Decaying sums of the values, of their weights, and of the squared weights.
_Sums = tuple[float, float, float]


@dataclass(frozen=True)
class Evidence:
    """All probe results so far, in plain values."""

    sums: dict[str, _Sums] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)
    #: Half the squared changes of all sources from probe to probe, and their count.
    #: Unlike the spread about a mean, that is blind to a trend.
    changes: tuple[float, float] = (0.0, 0.0)
    admitted: list[str] = field(default_factory=list)
    with_own_head: list[str] = field(default_factory=list)
    #: The first rounds' agreements, of each source that has not clearly disagreed.
    first: dict[str, list[float]] = field(default_factory=dict)

    def after(self, result: ProbeResult, target: str) -> Evidence:
        """Return the evidence with one more ``result``."""
        sums, new = dict(self.sums), result.agreements
        for name, value in new.items():
            total, mass, squares = sums.get(name, (0, 0, 0))
            sums[name] = (
                _DECAY * total + value,
                _DECAY * mass + 1,
                _DECAY**2 * squares + 1,
            )
        steps = [new[n] - self.last[n] for n in new if n != target and n in self.last]
        total, count = self.changes
        total = _DECAY * total + sum(step * step for step in steps) / 2
        count = _DECAY * count
        heads = [name for name in self.with_own_head if name not in new]
        first: dict[str, list[float]] = {n: [] for n in new if n not in self.sums}
        first.update(self.first)
        for name in first.keys() & new.keys():
            first[name] = [*first[name], new[name]][:FIRST_ROUNDS]
        updated = Evidence(
            sums,
            {**self.last, **new},
            (total, count + len(steps)) if steps else self.changes,
            self.admitted,
            sorted([*heads, *result.with_own_head]),
        )
        others = (name for name in sums if name != target)
        return replace(
            updated,
            admitted=[n for n in others if updated._is_admitted(n, target)],
            first={
                name: values
                for name, values in first.items()
                if name == target or not updated._disagrees(name)
            },
        )

    def agreement(self, name: str) -> float:
        """Return a source's mean agreement, in which recent results count most."""
        total, mass, _ = self.sums.get(name, (0, 1, 0))
        return total / mass

    def weights(self, target: str, candidates: Mapping[str, float]) -> dict[str, float]:
        """Return the weights of ``candidates``, relative to 1 for the target.

        Args:
            target: The target's name.
            candidates: The length of each one's pass, relative to the target's.
        """
        means = {n: self.agreement(n) for n in candidates if n in self.admitted}
        best = max(means.values(), default=0)
        claims = {
            name: mean / max(mean, self._standard_error(name)) * (mean / best) ** 2
            for name, mean in means.items()
        }
        room = _BASE_WEIGHT_CAP + _CAP_PER_SELF_AGREEMENT * max(
            self.agreement(target), 0
        )
        scale = room / max(sum(claims.values()), 1)
        floors = dict.fromkeys(self.with_own_head, OWN_HEAD_WEIGHT)
        like = {n: size for n, size in candidates.items() if self._is_like(n, target)}
        shrink = _LIKE_WEIGHT_CAP / max(sum(like.values()), _LIKE_WEIGHT_CAP)
        return {
            n: max(scale * claims.get(n, 0), shrink * like.get(n, 0), floors.get(n, 0))
            for n in candidates
        }

    def _is_like(self, name: str, target: str) -> bool:
        values, own = self.first.get(name, []), self.first.get(target, [])
        if min(len(values), len(own)) < FIRST_ROUNDS or min(own) <= 0:
            return False
        return min(values) >= _LIKE_FRACTION * statistics.median(own)

    def _disagrees(self, name: str) -> bool:
        return self.changes[1] >= _MIN_CHANGES and (
            self.agreement(name) < -_ERRORS_TO_LEAVE * self._standard_error(name)
        )

    def _is_admitted(self, name: str, target: str) -> bool:
        if name in self.admitted:
            return self.agreement(name) > 0
        bar = _ENTRY_FRACTION * max(self.agreement(target), 0)
        return self.changes[1] >= _MIN_CHANGES and (
            self.agreement(name) > bar + _ERRORS_TO_ENTER * self._standard_error(name)
        )

    def _standard_error(self, name: str) -> float:
        """Return the standard error of a source's ``agreement``."""
        total, count = self.changes
        _, mass, squares = self.sums[name]
        return math.sqrt(total / count * squares) / mass
