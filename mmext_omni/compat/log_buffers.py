"""Log buffers for the message hub, built on ``HistoryBuffer``'s private arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.logging import HistoryBuffer, MessageHub

#: Updates wait in a list until they are read, or until this many have gathered.
_MOST_PENDING = 1024


class _Column:
    """An array that grows at its end, and drops its oldest values beyond a limit."""

    def __init__(self, values: Any) -> None:
        self._array = np.asarray(values)
        self._start, self._stop = 0, len(self._array)

    @property
    def values(self) -> np.ndarray:
        return self._array[self._start : self._stop]

    def extend(self, values: Sequence[float], limit: int) -> None:
        new = np.asarray(values)
        stop = self._stop + len(new)
        dtype = self._array.dtype
        if stop <= len(self._array) and np.promote_types(dtype, new.dtype) == dtype:
            self._array[self._stop : stop] = new
            self._stop = stop
        else:
            grown = np.append(self.values, new)  # picks the dtype as mmengine does
            room = np.empty(len(grown) // 4 + 64, grown.dtype)
            self._array = np.concatenate([grown, room])
            self._start, self._stop = 0, len(grown)
        self._start = max(self._start, self._stop - limit)


class GrowingHistory(HistoryBuffer):
    """A ``HistoryBuffer`` whose ``update`` does not copy the whole history.

    Its copies are stock buffers, so checkpoints do not depend on this package.
    """

    def __init__(self, stock: HistoryBuffer) -> None:
        self.max_length = stock.max_length
        self._new_values: list[float] = []
        self._new_counts: list[int] = []
        self._log_history, self._count_history = stock.data

    @property
    def _log_history(self) -> np.ndarray:
        self._flush()
        return self._logs.values

    @_log_history.setter
    def _log_history(self, values: np.ndarray) -> None:
        self._flush()
        self._logs = _Column(values)
        self._means: dict[int | None, Any] = {}

    @property
    def _count_history(self) -> np.ndarray:
        self._flush()
        return self._counts.values

    @_count_history.setter
    def _count_history(self, values: np.ndarray) -> None:
        self._flush()
        self._counts = _Column(values)
        self._means = {}

    def update(self, log_val: float, count: int = 1) -> None:
        if not isinstance(log_val, (int, float)) or not isinstance(count, (int, float)):
            raise TypeError(f'cannot log {log_val!r} with count {count!r}: not numbers')
        self._new_values.append(log_val)
        self._new_counts.append(count)
        if len(self._new_values) == _MOST_PENDING:
            self._flush()

    def _flush(self) -> None:
        if self._new_values:
            self._logs.extend(self._new_values, self.max_length)
            self._counts.extend(self._new_counts, self.max_length)
            self._new_values, self._new_counts = [], []
            self._means = {}

    def mean(self, window_size: int | None = None) -> Any:
        """Return the mean of the last ``window_size`` values.

        It is cached, since of many sources only a few change from line to line.
        """
        self._flush()
        if window_size not in self._means:
            self._means[window_size] = super().mean(window_size).item()
        return self._means[window_size]

    def __deepcopy__(self, memo: dict[int, Any]) -> HistoryBuffer:
        return HistoryBuffer(*self.data, self.max_length)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return HistoryBuffer, (*self.data, self.max_length)


class Gauge(HistoryBuffer):
    """A buffer of one value, so that the log processor has nothing to average.

    The processor averages any key with ``loss`` or ``time`` in it, even in a source's
    name.
    """

    def __init__(self, value: float) -> None:
        super().__init__([value], [1], max_length=1)
        self._value = value
        self.was_read = False

    def update(self, log_val: float, count: int = 1) -> None:
        self._value = log_val
        self._log_history = np.array([log_val])

    def current(self) -> Any:
        self.was_read = True
        return self._value  # a log line copies and encodes NumPy's scalars far slower

    def mean(self, window_size: int | None = None) -> Any:
        return self.current()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return HistoryBuffer, (*self.data, self.max_length)


def set_gauge(hub: MessageHub, key: str, value: float) -> None:
    """Show ``value`` in the log under ``key``, without a history.

    Unlike ``update_scalar``, this keeps the key out of checkpoints.
    """
    if (gauge := hub.log_scalars.get(key)) is None:
        hub.log_scalars[key] = Gauge(value)
    else:
        gauge.update(value)
