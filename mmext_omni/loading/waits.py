"""Warns, from a second thread, when the trainer waits long for data."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial

from mmengine.runner import Runner, ValLoop

from ..extension import OmniEvalLoop, RunnerHook
from ..utils.errors import log

#: The first warning comes after this long, and each further one after twice as long.
WARN_SECONDS = 30.0
_POLL_SECONDS = 0.25


_wait: waiting_for | None = None
_watcher: threading.Thread | None = None
#: The watching thread calls these again and again while a wait lasts.
listeners: list[Callable[[], None]] = []


class waiting_for:
    """Watches a wait of the main thread. Of nested waits, the outer one counts.

    Args:
        subject: Says what is waited for, if a warning needs it.
    """

    def __init__(self, subject: Callable[[], str]) -> None:
        self.subject = subject
        self.warns_after = WARN_SECONDS

    def __enter__(self) -> None:
        global _wait, _watcher
        if _wait is None and threading.get_ident() == threading.main_thread().ident:
            if _watcher is None or not _watcher.is_alive():  # no thread survives a fork
                _watcher = threading.Thread(target=_watch, daemon=True)
                _watcher.start()
            self.began = time.monotonic()
            _wait = self

    def __exit__(self, *_: object) -> None:
        global _wait
        if _wait is self:
            _wait = None


def watched(batches: Iterable[object], source: str) -> Iterator[object]:
    """Yield ``batches``, and watch the wait for each."""
    iterator, end = iter(batches), object()
    for number in itertools.count():
        with waiting_for(partial('source {!r}, batch {}'.format, source, number)):
            batch = next(iterator, end)
        if batch is end:
            return
        yield batch


def seconds_waited() -> float:
    """Return how long the current wait has lasted, or 0 if there is none."""
    wait = _wait
    return time.monotonic() - wait.began if wait else 0


def _watch() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        if (wait := _wait) is None:
            continue
        if time.monotonic() - wait.began >= wait.warns_after:
            log(
                f'Still waiting, after {wait.warns_after:g} s, for {wait.subject()}. '
                "With workers, the dataloader's timeout would end such a wait.",
                logging.ERROR,  # from any rank
            )
            wait.warns_after *= 2
        for listener in list(listeners):
            listener()


class ValWaitHook(RunnerHook):
    """Watches the waits of a stock validation loop, which no loader of ours serves.

    It runs last, so that other hooks' time does not count as waiting. The train loop
    closes ``wait`` after each validation, even one that fails.
    """

    priority = 'LOWEST'

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.wait = ExitStack()

    def before_val_epoch(self, runner: Runner) -> None:
        self._expect(runner, 0)

    def before_val_iter(self, runner: Runner, *args: object, **kw: object) -> None:
        self.wait.close()

    def after_val_iter(self, runner: Runner, batch_idx: int, **kw: object) -> None:
        self._expect(runner, batch_idx + 1)

    def after_val(self, runner: Runner) -> None:
        self.wait.close()

    def _expect(self, runner: Runner, batch: int) -> None:
        loop = runner.val_loop
        is_stock = isinstance(loop, ValLoop) and not isinstance(loop, OmniEvalLoop)
        # After the last batch, metrics may take as long as they need.
        if is_stock and batch < len(runner.val_dataloader):
            subject = partial('batch {} of val_dataloader'.format, batch)
            self.wait.enter_context(waiting_for(subject))
