"""Runs a checkpoint's file operations in order, while training goes on."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Chores:
    """After one has failed, no later one runs until the failure has been raised.

    Args:
        background: Run them in a thread, for which Python waits before it exits.
    """

    def __init__(self, background: bool) -> None:
        self._background = background
        self._thread: ThreadPoolExecutor | None = None
        self._last: Future[None] | None = None

    def add(self, chore: Callable[[], None]) -> None:
        """Do ``chore`` after the earlier ones."""
        if not self._background:
            return chore()

        def in_turn(earlier: Future[None] | None) -> None:
            if earlier is not None:
                earlier.result()
            chore()

        self._thread = self._thread or ThreadPoolExecutor(1, 'checkpoint')
        self._last = self._thread.submit(in_turn, self._last)

    def check(self) -> None:
        """Raise a failure, if there has been one."""
        if self._last is not None and self._last.done():
            self.wait()

    def wait(self) -> None:
        """Until all are done. It raises a failure."""
        thread, last, self._thread, self._last = self._thread, self._last, None, None
        if thread is not None and last is not None:
            thread.shutdown()
            last.result()
