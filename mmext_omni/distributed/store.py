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

_PATIENCE = timedelta(seconds=5)
#: For a rank to come to a save, and for one to finish a save.
_MAIL_PATIENCE, _SAVE_PATIENCE = timedelta(seconds=30), timedelta(minutes=10)
#: A TCPStore takes at most 8 MiB at once.
_PIECE_BYTES = 4 << 20


def _new_key(subject: str) -> str:
    """The same on all ranks, and none that a store has from before a restart."""
    token = [uuid.uuid4().hex]
    broadcast_object_list(token)
    return f'mmext_omni/{token[0]}/{subject}'


def _wait_for_the_gpu() -> None:
    """NCCL returns from a gradient synchronisation before the others have come."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


class RankVote:
    """Picks the one poll at which every rank acts, each time that any rank wants to.

    A gradient synchronisation must lie between two polls. It is what guarantees that
    every rank sees a request before it reaches the poll that the request names.
    """

    def __init__(self) -> None:
        self._alone = get_dist_info()[1] == 1
        self._polls = self._round = 0
        self._prefix = _new_key('vote')

    def poll(self, wants_to: bool) -> bool:
        """Whether to act now."""
        if self._alone:
            return wants_to
        _wait_for_the_gpu()
        self._polls += 1
        store, key = default_store(), f'{self._prefix}/{self._round}'
        # Only `add`: in conda-forge's torch 2.1, `compare_set` is a segfault.
        if wants_to and store.add(f'{key}/wishes', 1) == 1:
            # The next poll, since other ranks may have passed this one.
            store.add(key, self._polls + 1)
        is_agreed = 0 < store.add(key, 0) <= self._polls
        self._round += is_agreed
        return is_agreed


class LeaderElection:
    """Picks one of however many ranks come to do a thing, without the others."""

    def __init__(self) -> None:
        self._key = _new_key('volunteer')

    @contextmanager
    def elect(self) -> Iterator[bool]:
        """Whether this rank is the first. Any other is held until that one is done."""
        if get_dist_info()[1] == 1:
            yield True
        elif (store := default_store()).add(self._key, 1) == 1:
            try:
                yield True
            finally:
                store.set(f'{self._key}/done', '')
        else:
            with suppress(RuntimeError):  # the store may end with the first rank
                store.wait([f'{self._key}/done'], _SAVE_PATIENCE)
            yield False


class OptionalBarrier:
    """Tells each rank that comes whether all have, so that a collective cannot hang."""

    def __init__(self) -> None:
        self._rank, self._world_size = get_dist_info()
        self._prefix = _new_key('roll_call')
        self._calls = Counter[str]()
        # Rank 0 is sure to come, but may be writing an earlier checkpoint.
        self._patience = _SAVE_PATIENCE if self._rank else _MAIL_PATIENCE

    def all_came(self, label: str) -> bool:
        """Wait a while for the other ranks. All that come get the same answer."""
        self._calls[label] += 1
        store, key = default_store(), f'{self._prefix}/{label}/{self._calls[label]}'
        store.set(f'{key}/{self._rank}', '')
        try:
            store.wait([f'{key}/{r}' for r in range(self._world_size)], self._patience)
            answer = 'yes'
        except RuntimeError:
            answer, self._patience = 'no', _PATIENCE
        if store.add(f'{key}/answers', 1) == 1:
            store.set(key, answer)
        return store.get(key) == b'yes'


class RankMailbox:
    """Carries bytes to rank 0. No other rank ever waits."""

    def __init__(self) -> None:
        self._rank, self._world_size = get_dist_info()
        self._prefix = _new_key('mail')
        self._patience = _MAIL_PATIENCE

    def post(self, label: str, data: bytes) -> None:
        """Leave ``data`` for rank 0."""
        store, key = default_store(), f'{self._prefix}/{label}/{self._rank}'
        for number, start in enumerate(starts := range(0, len(data), _PIECE_BYTES)):
            store.set(f'{key}/{number}', data[start : start + _PIECE_BYTES])
        store.add(key, len(starts))

    def collect(self, label: str) -> dict[int, bytes]:
        """By rank, what has come under ``label`` in good time."""
        store = default_store()
        keys = {r: f'{self._prefix}/{label}/{r}' for r in range(1, self._world_size)}
        with suppress(RuntimeError):
            store.wait(list(keys.values()), self._patience)
        posts = {}
        for rank, key in keys.items():
            if pieces := [f'{key}/{number}' for number in range(store.add(key, 0))]:
                posts[rank] = b''.join(map(store.get, pieces))
            for used in (*pieces, key):
                store.delete_key(used)
        # Ranks that have stayed away once are likely never to come.
        self._patience = _MAIL_PATIENCE if len(posts) == len(keys) else _PATIENCE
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
