"""A program inherits the blocked signals of whatever starts it, and so of a worker."""

from __future__ import annotations

import signal
import subprocess
from functools import cache, wraps
from typing import Any


@cache
def unblock_in_programs(*signals: signal.Signals) -> None:
    """From now on, ``subprocess`` unblocks ``signals`` for what it starts."""
    start: Any = subprocess.Popen.__init__

    @wraps(start)
    def start_unblocked(*args: Any, **options: Any) -> None:
        own = options.get('preexec_fn')

        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
            if own is not None:
                own()

        # With a `preexec_fn`, the hooks of a fork run, and those block them.
        if own or signal.pthread_sigmask(signal.SIG_BLOCK, []) & set(signals):
            options['preexec_fn'] = prepare
        start(*args, **options)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
