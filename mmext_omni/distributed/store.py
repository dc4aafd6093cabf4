"""Lets ranks agree through the process group's store, so that none waits for long."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
from mmengine.dist import broadcast_object_list, get_dist_info

from ..compat.distributed import default_store
from ..utils.errors import ConfigError

#: How long to wait for a rank that may never come.
_SHORT_TIMEOUT = timedelta(seconds=5)
#: How long to wait for a rank to join a save.
_JOIN_TIMEOUT = timedelta(seconds=30)
#: How long to wait for a rank to finish a save.
_SAVE_PATIENCE = timedelta(minutes=10)
#: A TCPStore takes at most 8 MiB at once.
_PIECE_BYTES = 4 << 20


def _new_key(subject: str) -> str:
    """Return a new store key that is the same on all ranks. A collective.

    It is random, since a store may hold keys from before a restart.
    """
    token = [uuid.uuid4().hex]
    broadcast_object_list(token)
    return f'mmext_omni/{token[0]}/{subject}'


def _wait_for_the_gpu() -> None:
    """Wait until this rank's GPU has done its queued work.

    NCCL returns from a gradient synchronisation before the other ranks have joined it.
    """
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


class RankVote:
    """Makes all ranks act at the same poll, each time that any rank wants to.

    A gradient synchronisation must lie between two polls. It is what guarantees that
    every rank sees a request before it reaches the poll that the request names.
    """

    def __init__(self) -> None:
        self._alone = get_dist_info()[1] == 1
        self._polls = self._round = 0
        self._prefix = _new_key('vote')

    def poll(self, wants_to: bool) -> bool:
        """Return whether all ranks act now. ``wants_to`` asks that they do."""
        if self._alone:
            return wants_to
        _wait_for_the_gpu()
        self._polls += 1
        store = default_store()
        key = f'{self._prefix}/{self._round}'
        # Only `add`: in conda-forge's torch 2.1, `compare_set` is a segfault.
        if wants_to and store.add(f'{key}/wishes', 1) == 1:
            # The next poll, since other ranks may have passed this one.
            store.add(key, self._polls + 1)
        is_agreed = 0 < store.add(key, 0) <= self._polls
        if is_agreed:
            self._round += 1
        return is_agreed


class LeaderElection:
    """Picks the first rank to arrive, without waiting for the ranks that do not."""

    def __init__(self) -> None:
        self._key = _new_key('volunteer')

    @contextmanager
    def elect(self) -> Iterator[bool]:
        """Yield whether this rank is the first to arrive.

        Any other rank waits until the first has left the context.
        """
        if get_dist_info()[1] == 1:
            yield True
            return
        store = default_store()
        if store.add(self._key, 1) == 1:
            try:
                yield True
            finally:
                store.set(f'{self._key}/done', '')
        else:
            with suppress(RuntimeError):  # the store may end with the first rank
                store.wait([f'{self._key}/done'], _SAVE_PATIENCE)
            yield False


class FirstOnAnyRank:
    """Finds the first step at which something happens on any rank. No rank waits."""

    def __init__(self, subject: str) -> None:
        self._key = _new_key(subject)
        self._step: int | None = None

    def claim(self, step: int) -> bool:
        """Return whether no rank has claimed another step before this one."""
        if self._step is not None:
            return False
        self._step = step
        if get_dist_info()[1] == 1:
            return True
        store = default_store()
        if store.add(f'{self._key}/claims', 1) == 1:
            store.add(self._key, step + 1)
        return not 0 < store.add(self._key, 0) <= step


class OptionalBarrier:
    """A barrier that says whether all ranks came, so that no collective hangs."""

    def __init__(self) -> None:
        self._rank, self._world_size = get_dist_info()
        self._prefix = _new_key('roll_call')
        self._calls = Counter[str]()
        # Rank 0 is sure to come, but may be writing an earlier checkpoint.
        self._patience = _SAVE_PATIENCE if self._rank else _JOIN_TIMEOUT

    def all_came(self, label: str) -> bool:
        """Wait a while for the other ranks, and return whether all came.

        Every rank that comes gets the same answer.
        """
        self._calls[label] += 1
        store = default_store()
        key = f'{self._prefix}/{label}/{self._calls[label]}'
        store.set(f'{key}/{self._rank}', '')
        try:
            store.wait(
                [f'{key}/{rank}' for rank in range(self._world_size)], self._patience
            )
            answer = 'yes'
        except RuntimeError:
            answer = 'no'
            self._patience = _SHORT_TIMEOUT
        if store.add(f'{key}/answers', 1) == 1:
            store.set(key, answer)
        return store.get(key) == b'yes'


class RankMailbox:
    """Carries bytes to rank 0. No other rank ever waits."""

    def __init__(self) -> None:
        self._rank, self._world_size = get_dist_info()
        self._prefix = _new_key('mail')
        self._patience = _JOIN_TIMEOUT

    def post(self, label: str, data: bytes) -> None:
        """Leave ``data`` for rank 0."""
        store = default_store()
        key = f'{self._prefix}/{label}/{self._rank}'
        starts = range(0, len(data), _PIECE_BYTES)
        for number, start in enumerate(starts):
            store.set(f'{key}/{number}', data[start : start + _PIECE_BYTES])
        store.add(key, len(starts))

    def collect(self, label: str) -> dict[int, bytes]:
        """Return what each rank has posted under ``label`` before the timeout."""
        store = default_store()
        keys = {
            rank: f'{self._prefix}/{label}/{rank}'
            for rank in range(1, self._world_size)
        }
        with suppress(RuntimeError):
            store.wait(list(keys.values()), self._patience)
        posts = {}
        for rank, key in keys.items():
            if pieces := [f'{key}/{number}' for number in range(store.add(key, 0))]:
                posts[rank] = b''.join(map(store.get, pieces))
            for used in (*pieces, key):
                store.delete_key(used)
        # Ranks that have stayed away once are likely never to come.
        self._patience = _JOIN_TIMEOUT if len(posts) == len(keys) else _SHORT_TIMEOUT
        return posts


class SameOnAllRanks:
    """Checks that all ranks make the same calls, without blocking if some do not."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._rank, self._world_size = get_dist_info()
        self._prefix = _new_key(subject)
        self._calls = 0
        self._unchecked: list[list[str]] = []

    def announce(self, call: str) -> None:
        """Publish ``call``, and compare it with the other ranks' if they arrive."""
        if self._world_size == 1:
            return
        self._calls += 1
        keys = [
            f'{self._prefix}/{self._calls}/{rank}' for rank in range(self._world_size)
        ]
        default_store().set(keys[self._rank], call)
        if not self._compare(keys):  # rank 0 may only be writing a checkpoint
            self._unchecked.append(keys)

    def settle(self) -> None:
        """Compare the calls that ``announce`` could not compare.

        Call it after a gradient synchronisation, when no rank can still be behind.
        """
        if self._unchecked:
            _wait_for_the_gpu()
        while self._unchecked:
            if not self._compare(self._unchecked.pop()):
                raise ConfigError(
                    f'rank {self._rank} called {self._subject}, but not every rank '
                    'did. Call it on all ranks, at the same iteration.'
                )

    def _compare(self, keys: list[str]) -> bool:
        store = default_store()
        try:
            store.wait(keys, _SHORT_TIMEOUT)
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
