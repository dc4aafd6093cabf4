"""Turns a stop signal to any rank into a decision of all ranks."""

from __future__ import annotations

import signal
import threading
from typing import Any

from ..agreement import StopVote
from ..loading.workers import STOP_SIGNALS


class StopRequest:
    """Catches SIGTERM and SIGUSR1 from now until ``release``."""

    def __init__(self) -> None:
        self._received = self._agreed = False
        self._vote = StopVote()
        self._former: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # Python's rule
            self._former = {n: signal.signal(n, self._receive) for n in STOP_SIGNALS}

    def _receive(self, number: int, frame: object) -> None:
        self._received = True

    def is_agreed(self) -> bool:
        """Whether to stop now. Every rank asks once after each optimizer step."""
        self._agreed = self._vote.poll(self._received)
        return self._agreed

    def release(self) -> None:
        """Give the signals back to their former handlers."""
        former, self._former = self._former, {}
        for number, handler in former.items():
            # On the way out, a repeated signal must not change the exit status.
            handler = signal.SIG_IGN if self._agreed else handler or signal.SIG_DFL
            signal.signal(number, handler)
