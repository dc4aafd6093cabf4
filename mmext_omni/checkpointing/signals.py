"""Turns a stop signal to any rank into a decision of all ranks."""

from __future__ import annotations

import atexit
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mmengine.dist import get_world_size

from ..distributed.store import RankVote
from ..loading import waits
from ..loading.workers import STOP_SIGNALS

#: ``EX_TEMPFAIL`` of sysexits.h: nothing is lost, and the run should be started again.
EXIT_PREEMPTED = 75
#: How long a signal lets a wait for data go on. torchrun and Slurm kill after 30.
GRACE_SECONDS = 10.0


class DataWaitInterrupted(BaseException):
    """Breaks off a wait for data. No dataset's ``except Exception`` can swallow it."""


def tell_job_script() -> None:
    """Create the file by which a launch script knows that a signal stopped the run.

    torchrun's status is then 1, and srun's that of the ranks that it has killed.
    """
    if path := os.environ.get('OMNI_STOPPED_FILE'):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).touch()


class ExitAlone(SystemExit):
    """Ends a rank while the others wait for it in a collective."""


def exit_alone() -> ExitAlone:
    """Return what to raise for this rank to exit without tidying its process group.

    Destroying an NCCL communicator waits for the node's other ranks, and the
    interpreter would do that as it shuts down.
    """

    def leave() -> None:
        logging.shutdown()
        sys.stdout.flush()
        os._exit(EXIT_PREEMPTED)

    if get_world_size() > 1:
        atexit.register(leave)
    return ExitAlone(EXIT_PREEMPTED)


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Send the stop signals to ``handler`` while the context is open.

    On exit, a handler that other code has set in the meantime stays.
    """
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Python's rule
        for number in STOP_SIGNALS:
            previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            if signal.getsignal(number) == handler:
                signal.signal(number, previous or signal.SIG_DFL)


def _ignore_from_now() -> None:
    """Ignore the stop signals, so that a repeat cannot change the exit status."""
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def exiting_on_signal() -> Iterator[None]:
    """Exit at once on a stop signal while the context is open.

    This is for the time before training, when there is nothing to save.
    """

    def exit_now(number: int, frame: object) -> None:
        os.write(2, b'Stopped by a signal, with nothing to save.\n')
        tell_job_script()
        os._exit(EXIT_PREEMPTED)  # mmengine has bare excepts, which swallow SystemExit

    with _handling(exit_now):
        yield


class StopRequest:
    """Records a stop signal, so that the run can stop once it can be saved.

    Args:
        breaks_waits: Raise ``DataWaitInterrupted`` in a wait for data that goes on
            for ``GRACE_SECONDS`` after the signal.
    """

    def __init__(self, breaks_waits: bool) -> None:
        self._breaks_waits = breaks_waits
        self._received_at: float | None = None
        self._vote = RankVote()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch SIGTERM and SIGUSR1 while the context is open."""
        waits.listeners.append(self._interrupt_if_stuck)
        try:
            with _handling(self._receive):
                yield
        finally:
            waits.listeners.remove(self._interrupt_if_stuck)

    def is_agreed(self) -> bool:
        """Return whether all ranks are to stop now.

        Every rank calls it once after each optimizer step.
        """
        is_agreed = self._vote.poll(self._received_at is not None)
        if is_agreed:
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

    def _interrupt_if_stuck(self) -> None:
        """Signal the main thread, if it still waits for data after the grace period.

        Only a signal gets it out of a blocking call.
        """
        main_thread_id = threading.main_thread().ident
        if self._is_stuck() and main_thread_id:
            signal.pthread_kill(main_thread_id, signal.SIGTERM)
