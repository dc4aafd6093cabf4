"""How long each source takes to load, and whether one keeps the trainer waiting."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from statistics import fmean

from ..errors import log

_RECENT_BATCHES = 10
#: A stretch of training is judged once it has this many batches and seconds of waiting.
_ENOUGH_BATCHES, _ENOUGH_WAITING = 16, 1.0
#: To be blamed, a source costs this part of the time, and so many times the others.
_PART_OF_THE_TIME, _TIMES_THE_OTHERS = 0.2, 2


class LoadTimes:
    """Is told what each batch took, and warns of the first source that is to blame."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[float]] = {}
        self._stretch = _Stretch()
        self._suspect: str | None = None
        self._has_warned = self._is_excused = False

    def of(self, source: str) -> float | None:
        """The mean seconds of its last batches, if it has had any."""
        return fmean(self._recent[source]) if source in self._recent else None

    def loaded(self, source: str, seconds: float, is_stream: bool = False) -> None:
        """Count a batch. Of a stream's, only the time waited for it is known."""
        self._recent.setdefault(source, deque(maxlen=_RECENT_BATCHES)).append(seconds)
        stretch = self._stretch
        stretch.batches[source] += 1
        (stretch.stream_waits if is_stream else stretch.pool_work)[source] += seconds
        stretch.waited += seconds * is_stream

    def excuse_next_wait(self) -> None:
        """The pool is starting, for which no source is to blame."""
        self._is_excused = True

    def waited_for_pool(self, seconds: float) -> None:
        """Count the trainer's wait for one step."""
        seconds, self._is_excused = 0 if self._is_excused else seconds, False
        self._stretch.pool_wait += seconds
        self._stretch.waited += seconds

    def judge(self) -> None:
        """Warn, once, if the same source is to blame for two stretches in a row."""
        if self._has_warned or not self._stretch.is_long_enough:
            return
        streams = self._stretch.stream_waits
        (culprit, part), self._stretch = self._stretch.verdict(), _Stretch()
        if culprit is not None and culprit == self._suspect:
            self._has_warned = True
            whose = 'its' if culprit in streams else "train_dataloader's"
            log(
                f'Source {culprit!r} holds training back: the trainer waits for it '
                f'{part:.0%} of the time, and a batch takes {self.of(culprit):.3g} s. '
                f'Raise {whose} num_workers, or make its samples cheaper to load.'
            )
        self._suspect = culprit


class _Stretch:
    """Sums over some steps of training."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.batches: Counter[str] = Counter()
        self.pool_work: dict[str, float] = defaultdict(float)
        self.stream_waits: dict[str, float] = defaultdict(float)
        self.pool_wait = self.waited = 0.0

    @property
    def is_long_enough(self) -> bool:
        if self.waited < _ENOUGH_WAITING or len(self.batches) < 2:
            return False
        return sum(self.batches.values()) >= _ENOUGH_BATCHES

    def verdict(self) -> tuple[str | None, float]:
        """The source to blame, if any, and the part of the time that it has cost."""
        # By their work, since a cheap batch that queues behind a slow one is late too.
        per_second = self.pool_wait / (sum(self.pool_work.values()) or 1)
        waits = {name: work * per_second for name, work in self.pool_work.items()}
        waits.update(self.stream_waits)
        worst = max(waits, key=waits.__getitem__)
        part = waits[worst] / (time.perf_counter() - self.began)
        own = waits.pop(worst) / self.batches[worst]
        others = sum(waits.values()) / sum(self.batches[name] for name in waits)
        is_to_blame = part >= _PART_OF_THE_TIME and own >= _TIMES_THE_OTHERS * others
        return worst if is_to_blame else None, part
