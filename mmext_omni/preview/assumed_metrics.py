"""The validation results that a dry run pretends to get."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..checkpointing.lr_replay import ReplayedMetrics

_ASSUMED = 1.0


class AssumedMetrics(ReplayedMetrics):
    """Answers each validation from the given results, and assumes any later results.

    Args:
        metrics, monitors, by_epoch: As for ``ReplayedMetrics``.
        bests: In a resumed run, the best value so far of some of ``monitors``.
    """

    def __init__(
        self,
        metrics: Sequence[Any] | None,
        monitors: Sequence[str],
        by_epoch: bool,
        bests: Mapping[str, float],
    ) -> None:
        super().__init__(metrics, monitors, by_epoch)
        self._assumed = {**dict.fromkeys(monitors, _ASSUMED), **bests}
        self._missed = self._skipped = 0

    def after(self, epoch: int, iteration: int) -> dict[str, Any] | None:
        """Return the results of the validation after ``epoch`` or ``iteration``.

        Past the last record they are assumed. In a gap between records they are
        ``None``.
        """
        if (results := self.recorded(epoch, iteration)) is not None:
            return results
        if self._number < self._end:  # a guess could be a best that nothing real beats
            self._skipped += 1
            return None
        self._missed += 1
        return dict(self._rows.get(self._end, self._assumed))

    def notes(self) -> list[str]:
        """Return a note on each thing that had to be assumed."""
        watched = self._watched
        if not watched:
            if self._given:
                return ['Nothing in this run follows the given metrics.']
            return []
        if not self._asked:
            return [f'The run never validates, so nothing follows {watched}.']
        if not self._given:
            return [
                f'Assumed that {watched} never improves after the first validation, '
                'which gives the earliest decay. --metrics gives real values.'
            ]
        notes = []
        for count, remedy in (
            (self._skipped, 'Left those out.'),
            (self._missed, 'Assumed that it stays as it was.'),
        ):
            if count > 0:
                notes.append(
                    f'The metrics have no {watched} for {count} of the {self._asked} '
                    f'validations. {remedy}'
                )
        spare = len(self._rows) - self._asked
        if self._clock is None and spare > 0:
            notes.append(f'The last {spare} of the given metrics are past the run.')
        return notes
