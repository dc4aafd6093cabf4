"""The validation results that a dry run, or a replay, pretends to get."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ConfigError

_ASSUMED = 1.0


class PretendMetrics:
    """Answers each validation from ``metrics``.

    Args:
        metrics: A number or a dict for each validation in turn; or the records of
            ``eval_history``, matched by their epoch or iteration; or ``None``.
        monitors: The keys that plateau schedulers and hooks watch.
        by_epoch: Whether the run counts epochs.
        bests: The best so far of some of ``monitors``, in a run that was resumed.
    """

    def __init__(
        self,
        metrics: Sequence[Any] | None,
        monitors: Sequence[str],
        by_epoch: bool,
        bests: Mapping[str, float] | None = None,
    ) -> None:
        self._watched = ' and '.join(map(repr, monitors))
        self._given = metrics is not None
        self._clock: str | None = None
        self._rows: dict[int, Mapping[str, Any]] = {}
        self._assumed = {**dict.fromkeys(monitors, _ASSUMED), **(bests or {})}
        self._asked = self._missed = self._skipped = 0
        first_at: dict[int, int] = {}
        for number, row in enumerate(metrics or (), 1):
            if not isinstance(row, Mapping):
                row = dict.fromkeys(monitors, row)
            elif isinstance(row.get('metrics'), Mapping):
                self._clock = 'epoch' if by_epoch and 'epoch' in row else 'iter'
                number, at, row = row[self._clock], row.get('iter', 0), row['metrics']
                # A hook's results from inside the next epoch have this one's number.
                if at > first_at.get(number, at):
                    continue
                if all(monitor in row for monitor in monitors):
                    first_at[number] = at
            if all(monitor in row for monitor in monitors):
                # The history file writes NaN as null.
                self._rows[number] = {
                    k: float('nan') if v is None else v for k, v in row.items()
                }
        self._end = max(self._rows, default=0)
        if self._given and not self._rows:
            raise ConfigError(
                f'the given metrics have no value of {self._watched}, '
                'which the run monitors. Give those of a run that reports it.'
            )

    def recorded(self, epoch: int, iteration: int) -> dict[str, Any] | None:
        """The given results of the next validation, at this epoch and iteration."""
        self._asked += 1
        clocks = {None: self._asked, 'epoch': epoch, 'iter': iteration}
        self._number = clocks[self._clock]
        return dict(self._rows[self._number]) if self._number in self._rows else None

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
