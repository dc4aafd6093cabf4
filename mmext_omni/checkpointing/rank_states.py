"""Saves what differs from rank to rank: bad rows, streams, and the hooks' states."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mmengine.dist import get_dist_info
from mmengine.runner import Runner

from ..distributed.collectives import on_any_rank
from ..distributed.store import RankMailbox
from ..loading.train_loader import TrainLoader
from ..planning.cursor import Position
from ..state.serialization import deserialize_state, serialize_state
from ..utils.errors import log
from ..utils.settings import Settings
from .hook_states import HookStates


class RankStates:
    """The state of every rank. The others post theirs to rank 0, which saves all.

    Args:
        runner: The Runner.
        loader: The train loop's loader.
    """

    def __init__(self, runner: Runner, loader: TrainLoader) -> None:
        self._runner, self._loader = runner, loader
        self.hooks = HookStates(runner)
        self._others: dict[int, Settings] = {}
        self._saves = Counter[str]()
        budgets = (bad_rows.budget for bad_rows in loader.bad_rows.values())
        has_state = any(budgets) or bool(loader.streams or self.hooks.hooks())
        ranks_differ = runner.world_size > 1 and any(on_any_rank([has_state]))
        self._mailbox = RankMailbox() if ranks_differ else None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Send each rank's part to rank 0, for ``state_dict`` inside the context."""
        if self._mailbox is not None:
            # Label by iteration, so that one rank's extra save shifts no later label.
            moment = f'{self._runner.iter}/{self._loader.plan.cursor.iteration}'
            self._saves[moment] += 1
            self._exchange(self._mailbox, f'{moment}/{self._saves[moment]}')
        try:
            yield
        finally:
            self._others = {}

    def _exchange(self, mailbox: RankMailbox, label: str) -> None:
        rank, world_size = get_dist_info()
        if rank:
            mailbox.post(label, pickle.dumps(self._local_state()))
        elif world_size > 1:
            posts = mailbox.collect(label)
            self._others = {rank: pickle.loads(post) for rank, post in posts.items()}
            if absent := sorted(set(range(1, world_size)) - set(posts)):
                log(
                    f'This checkpoint lacks the streams, bad rows and hooks of ranks '
                    f'{absent}. Call runner.save_checkpoint on every rank.'
                )

    def _local_state(self) -> dict[str, Any]:
        loader = self._loader
        streams = {
            name: dict(
                loader.plan.cursor.positions[name]._asdict(),
                state=serialize_state(loader.stream_state(name), f'source {name!r}'),
                is_checked=stream.overlap.is_done,
            )
            for name, stream in loader.streams.items()
        }
        bad_rows = {
            name: list(tracker.rows) for name, tracker in loader.bad_rows.items()
        }
        return dict(bad_rows=bad_rows, streams=streams, hooks=self.hooks.state_dict())

    def state_dict(self) -> list[Settings | None]:
        parts = {**self._others, self._runner.rank: self._local_state()}
        first, *others = (part['hooks'] for part in parts.values())
        for hooks in others:  # share equal states, so that each is stored once
            for key, serialized in hooks.items():
                if _are_equal(serialized, first.get(key)):
                    hooks[key] = first[key]
        return [parts.get(rank) for rank in range(self._runner.world_size)]

    def load_state_dict(self, parts: Sequence[Settings | None]) -> None:
        loader, rank = self._loader, self._runner.rank
        local = parts[rank] if rank < len(parts) else None
        same_ranks = len(parts) == self._runner.world_size
        for name in loader.state.carried_over:
            loader.bad_rows[name].rows = set(
                local['bad_rows'].get(name, ()) if local else ()
            )
            position = loader.plan.cursor.positions[name]
            state = None
            stream = local['streams'].get(name) if local and same_ranks else None
            if stream:
                position = Position(*(stream[key] for key in Position._fields))
                state = deserialize_state(stream['state'], f'source {name!r}')
            loader.seek_stream(name, position, state)
            if name in loader.streams and same_ranks:
                first = next(filter(None, parts))['streams'].get(name, {})
                loader.streams[name].overlap.resume(first.get('is_checked'))

        hooks = (local or next(filter(None, parts)))['hooks']
        if hooks and not (same_ranks and all(parts)):
            stored = [number for number, part in enumerate(parts) if part]
            log(
                f"The checkpoint has the hooks' states of ranks {stored}. Any other "
                f"rank takes rank {stored[0]}'s."
            )
        self.hooks.load_state_dict(hooks)


def _are_equal(first: Any, second: Any) -> bool:
    return first is not None and second is not None and first.equal(second)
