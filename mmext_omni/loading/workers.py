"""A worker process's signals and its end."""

from __future__ import annotations

import os
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import get_start_method, parent_process, resource_tracker

from ..compat.programs import unblock_in_programs

STOP_SIGNALS = [
    getattr(signal, n) for n in ('SIGTERM', 'SIGUSR1') if hasattr(signal, n)
]
_POLL_SECONDS = 0.5

_watched_pid: int | None = None
_shield_owners: weakref.WeakSet[object] = weakref.WeakSet()
_forks_are_hooked = False
_forking = threading.local()


def watch_parent(parent: int) -> None:
    """End this worker when ``parent`` dies, even while it is blocked on a queue."""
    global _watched_pid
    if _watched_pid != os.getpid():
        _watched_pid = os.getpid()
        if _is_shielded():
            unblock_in_programs(*STOP_SIGNALS)
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    shielded = _is_shielded()
    # Under forkserver, the process that forked this one is not `parent`.
    forked_by, started_by = os.getppid(), parent_process()
    direct = forked_by == parent or started_by is None
    while os.getppid() == parent if direct else started_by and started_by.is_alive():
        if not shielded:
            time.sleep(_POLL_SECONDS)
            continue
        received = signal.sigtimedwait(STOP_SIGNALS, _POLL_SECONDS)
        if received and received.si_pid == parent:
            break
    os._exit(0)


def shield_workers(owner: object) -> None:
    """While ``owner`` wants it, new workers obey no stop signal but their parent's.

    A scheduler signals every process of a job. If the workers died of that, torch
    would raise in the parent before it could save. Forks are hooked so that stock
    loaders are covered too.
    """
    global _forks_are_hooked
    if not _can_shield():
        return
    _shield_owners.add(owner)
    unblock_in_programs(*STOP_SIGNALS)
    if not _forks_are_hooked:
        _forks_are_hooked = True
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork
        )


def unshield_workers(owner: object) -> None:
    """Withdraw the wish that ``owner`` made with ``shield_workers``."""
    _shield_owners.discard(owner)


@contextmanager
def starting_workers(context: object) -> Iterator[None]:
    """Pass the shield on to workers that are spawned, which no fork hook sees."""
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


def _before_fork() -> None:
    _forking.mask = _block(STOP_SIGNALS) if _shield_owners else None
    _forking.parent = os.getpid()


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_fork() -> None:
    if _forking.mask is not None:
        watch_parent(_forking.parent)
