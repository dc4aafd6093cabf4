"""The iterations after which a run may be saved off its schedule."""

from __future__ import annotations

_PATIENCE_IN_WINDOWS = 8


class Chances:
    """Those that end an accumulation ``window``.

    A mix can step over every end. Then it is any iteration with an optimizer step.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._windows = self._iterations_without = 0

    def is_one(self, steps: int) -> bool:
        """Call after each iteration, with the steps made so far."""
        windows, made = divmod(steps, self._window)
        has_stepped, self._windows = windows > self._windows, windows
        self._iterations_without = self._iterations_without + 1 if made else 0
        is_overdue = self._iterations_without >= _PATIENCE_IN_WINDOWS * self._window
        return not made or (is_overdue and has_stepped)
