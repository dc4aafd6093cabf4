"""The validation results that a dry run pretends to get."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..checkpointing.lr_replay import ReplayedMetrics

_ASSUMED = 1.0


class AssumedMetrics(ReplayedMetrics):
    """Answers each validation from the given results, and past them by assumption.

    Args:
        metrics, monitors, by_epoch: As for ``ReplayedMetrics``.
        bests: The best so far of some of ``monitors``, in a run that was resumed.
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
        """``recorded``, or past the last record an assumption. ``None`` in a gap."""
        if (results := self.recorded(epoch, iteration)) is not None:
            return results
        if self._number < self._end:  # a guess could be a best that nothing real beats
            self._skipped += 1
            return None
        self._missed += 1
        return dict(self._rows.get(self._end, self._assumed))

    def notes(self) -> list[str]:
        """What had to be assumed."""
        if not (watched := self._watched):
            return ['Nothing in this run follows the given metrics.'] * self._given
        if not self._asked:
            return [f'The run never validates, so nothing follows {watched}.']
        if not self._given:
            return [
                f'Assumed that {watched} never improves after the first validation, '
                'which gives the earliest decay. --metrics gives real values.'
            ]
        lacking = (
            f'The metrics have no {watched} for {{}} of the {self._asked} validations.'
        )
        spare = len(self._rows) - self._asked if self._clock is None else 0
        notes = [
            (self._skipped, f'{lacking} Left those out.'),
            (self._missed, f'{lacking} Assumed that it stays as it was.'),
            (spare, 'The last {} of the given metrics are past the run.'),
        ]
        return [note.replace('{}', str(count)) for count, note in notes if count > 0]
