"""Ends a worker with its parent, and shields it from other senders' stop signals."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from multiprocessing import get_start_method, parent_process, resource_tracker
from multiprocessing.util import register_after_fork
from typing import Any

STOP_SIGNALS = [
    getattr(signal, n) for n in ('SIGTERM', 'SIGUSR1') if hasattr(signal, n)
]
_POLL_SECONDS = 0.5
_watched_pid: int | None = None
_shield_owners: weakref.WeakSet[object] = weakref.WeakSet()


def watch_parent(parent: int) -> None:
    """End this worker when ``parent`` dies, even while it is blocked on a queue."""
    global _watched_pid
    if _watched_pid != os.getpid():
        _watched_pid = os.getpid()
        if _is_shielded():
            _unblock_in_subprocesses()
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """Exit once ``parent`` has died, or has sent a stop signal."""
    shielded = _is_shielded()
    # Under forkserver, the process that forked this one is not `parent`.
    is_child = os.getppid() == parent
    started_by = parent_process()

    def parent_is_alive() -> bool:
        if is_child or started_by is None:
            return os.getppid() == parent
        return started_by.is_alive()

    while parent_is_alive():
        if not shielded:
            time.sleep(_POLL_SECONDS)
            continue
        received = signal.sigtimedwait(STOP_SIGNALS, _POLL_SECONDS)
        if received and received.si_pid == parent:
            break
    os._exit(0)


def shield_workers(owner: object) -> None:
    """Make new workers obey no stop signal but their parent's.

    A scheduler signals every process of a job. If the workers died of that, torch
    would raise in the parent before it could save. This covers the forked workers of
    stock loaders too, and lasts until ``unshield_workers(owner)``.
    """
    if _can_shield() and owner not in _shield_owners:
        _shield_owners.add(owner)
        register_after_fork(owner, _shield_forked_worker)


def unshield_workers(owner: object) -> None:
    """Withdraw the request that ``owner`` made with ``shield_workers``."""
    _shield_owners.discard(owner)


@contextmanager
def starting_workers(context: object) -> Iterator[None]:
    """Shield the workers that are spawned in a ``with`` block.

    Unlike forked workers, they do not run what ``shield_workers`` registers.
    """
    method = getattr(context, 'get_start_method', get_start_method)()
    if not _shield_owners or method == 'fork':
        yield
        return
    resource_tracker.ensure_running()  # starting it would unblock SIGTERM
    mask = _block(STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _can_shield() -> bool:
    return hasattr(signal, 'sigtimedwait')


def _is_shielded() -> bool:
    return _can_shield() and signal.SIGTERM in _block([])


def _block(signals: list[signal.Signals]) -> set[int | signal.Signals]:
    return signal.pthread_sigmask(signal.SIG_BLOCK, signals)


def _shield_forked_worker(owner: object) -> None:
    if owner not in _shield_owners:
        return
    parent = parent_process()
    if parent and parent.pid:
        _block(STOP_SIGNALS)
        watch_parent(parent.pid)


@cache
def _unblock_in_subprocesses() -> None:
    """Keep the programs that this worker starts from inheriting its blocked signals."""
    start: Any = subprocess.Popen.__init__

    @wraps(start)
    def start_unblocked(*args: Any, preexec_fn: Any = None, **options: Any) -> None:
        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            if preexec_fn is not None:
                preexec_fn()

        start(*args, preexec_fn=prepare, **options)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
