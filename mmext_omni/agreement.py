"""Lets ranks agree through the process group's store, so that none waits for long."""

from __future__ import annotations

import uuid
from datetime import timedelta

import torch
from mmengine.dist import broadcast_object_list, get_dist_info

from .compat.distributed import default_store
from .errors import ConfigError

_PATIENCE = timedelta(seconds=5)


def _new_key(subject: str) -> str:
    """The same on all ranks, and none that a store has from before a restart."""
    token = [uuid.uuid4().hex]
    broadcast_object_list(token)
    return f'mmext_omni/{token[0]}/{subject}'


class StopVote:
    """Picks the one poll at which every rank stops, once any rank wants to.

    A gradient synchronisation must lie between two polls. It is what guarantees that
    every rank sees a request before it reaches the poll that the request names.
    """

    def __init__(self) -> None:
        self._alone = get_dist_info()[1] == 1
        self._polls = 0
        if not self._alone:
            self._store = default_store()
            self._key = _new_key('stop')

    def poll(self, wants_to_stop: bool) -> bool:
        """Whether to stop now."""
        if self._alone:
            return wants_to_stop
        self._polls += 1
        # Only `add`: in conda-forge's torch 2.1, `compare_set` is a segfault.
        if wants_to_stop and self._store.add(f'{self._key}/wishes', 1) == 1:
            # The next poll, since other ranks may have passed this one.
            self._store.add(self._key, self._polls + 1)
        agreed = self._store.add(self._key, 0)
        return 0 < agreed <= self._polls


class SameOnAllRanks:
    """Checks that all ranks make the same calls, without blocking if some do not."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._rank, self._world_size = get_dist_info()
        self._prefix = _new_key(subject)
        self._calls = 0
        self._unchecked: list[list[str]] = []

    def announce(self, call: str) -> None:
        """Tell the other ranks of ``call``, and compare it with theirs if they can."""
        if self._world_size == 1:
            return
        self._calls += 1
        keys = [f'{self._prefix}/{self._calls}/{r}' for r in range(self._world_size)]
        default_store().set(keys[self._rank], call)
        if not self._compare(keys):  # rank 0 may only be writing a checkpoint
            self._unchecked.append(keys)

    def settle(self) -> None:
        """Call after a gradient synchronisation, when no rank can still be behind."""
        if self._unchecked and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # NCCL returns before the others have come
        while self._unchecked:
            if not self._compare(self._unchecked.pop()):
                raise ConfigError(
                    f'rank {self._rank} called {self._subject}, but not every rank '
                    'did. Call it on all ranks, at the same iteration.'
                )

    def _compare(self, keys: list[str]) -> bool:
        store = default_store()
        try:
            store.wait(keys, _PATIENCE)
        except RuntimeError:
            return False
        calls = [store.get(key).decode() for key in keys]
        for rank, call in enumerate(calls):
            if call != calls[0]:
                raise ConfigError(
                    f'the ranks called {self._subject} differently: rank 0 with '
                    f'{calls[0]}, and rank {rank} with {call}. Compute its arguments '
                    'from values that all ranks share, such as validation metrics.'
                )
        return True
