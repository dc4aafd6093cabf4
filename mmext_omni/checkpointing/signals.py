"""Turns a stop signal to any rank into a decision of all ranks."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..distributed.store import RankVote
from ..loading import waits
from ..loading.workers import STOP_SIGNALS

#: ``EX_TEMPFAIL`` of sysexits.h: nothing is lost, and the run should be started again.
EXIT_PREEMPTED = 75
#: How long a signal lets a wait for data go on. torchrun and Slurm kill after 30.
GRACE_SECONDS = 10.0


class DataWaitInterrupted(BaseException):
    """Breaks off a wait for data. No dataset's ``except Exception`` can swallow it."""


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Catch the stop signals inside. A handler that has been set since then stays."""
    can = threading.current_thread() is threading.main_thread()  # Python's rule
    former = {number: signal.signal(number, handler) for number in STOP_SIGNALS * can}
    try:
        yield
    finally:
        for number, earlier in former.items():
            if signal.getsignal(number) == handler:
                signal.signal(number, earlier or signal.SIG_DFL)


def _ignore_from_now() -> None:
    """On the way out, a repeated signal must not change the exit status."""
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def exiting_on_signal() -> Iterator[None]:
    """For the time before training, when there is nothing to save."""

    def leave(number: int, frame: object) -> None:
        os.write(2, b'Stopped by a signal, with nothing to save.\n')
        os._exit(EXIT_PREEMPTED)  # mmengine has bare excepts, which swallow SystemExit

    with _handling(leave):
        yield


class StopRequest:
    """A signal that is noted, and acted on when the run can be saved.

    Args:
        breaks_waits: Raise ``DataWaitInterrupted`` in a wait for data that outlasts the grace.
    """

    def __init__(self, breaks_waits: bool) -> None:
        self._breaks_waits = breaks_waits
        self._received_at: float | None = None
        self._vote = RankVote()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch SIGTERM and SIGUSR1 inside."""
        waits.listeners.append(self._nudge)
        try:
            with _handling(self._receive):
                yield
        finally:
            waits.listeners.remove(self._nudge)

    def is_agreed(self) -> bool:
        """Whether to stop now. Every rank asks once after each optimizer step."""
        if is_agreed := self._vote.poll(self._received_at is not None):
            _ignore_from_now()
        return is_agreed

    def _receive(self, number: int, frame: object) -> None:
        self._received_at = self._received_at or time.monotonic()
        if self._is_stuck():
            self._received_at = time.monotonic()  # for another try, if it is swallowed
            raise DataWaitInterrupted

    def _is_stuck(self) -> bool:
        if self._received_at is None or not self._breaks_waits:
            return False
        since_signal = time.monotonic() - self._received_at
        return min(since_signal, waits.seconds_waited()) >= GRACE_SECONDS

    def _nudge(self) -> None:
        """Only a signal gets the main thread out of a blocking call."""
        if self._is_stuck() and (main := threading.main_thread().ident):
            signal.pthread_kill(main, signal.SIGTERM)
