"""The plan's cursor as plain values, and how it carries over to a changed config."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ..errors import CheckpointError
from .plan import Plan
from .source import Position, Source
from .stream import StreamSource


def fingerprint(settings: Any) -> str:
    """Settings as text that is equal if they are; objects count by type alone."""

    def plain(value: Any) -> Any:
        if hasattr(value, 'tolist'):
            return value.tolist()
        return getattr(value, '__name__', type(value).__name__)

    return json.dumps(settings, sort_keys=True, default=plain)


class Cursor:
    """Saves and restores the position of ``plan``.

    It records sizes as the config gave them, since a resumed run starts from the
    config too, whatever hooks have swapped in since.
    """

    def __init__(self, plan: Plan, mix_settings: Any) -> None:
        self._plan = plan
        self._mix_settings = fingerprint(mix_settings)
        self._sizes = {
            name: dict(rows=source.rows, global_batch=source.global_batch)
            for name, source in plan.sources.items()
        }

    def save(self) -> dict[str, Any]:
        """What has been consumed."""
        plan = self._plan
        return dict(
            iter=plan.iteration,
            steps=plan.steps,
            mix=dict(
                settings=self._mix_settings, memory=plan.memory, shares=plan.shares
            ),
            sources={name: self._save_source(s) for name, s in plan.sources.items()},
        )

    def _save_source(self, source: Source) -> dict[str, Any]:
        return dict(
            **self._sizes[source.name],
            **asdict(source.position),
            bad_rows=list(source.bad_rows.rows),
            stream=source.save_state() if isinstance(source, StreamSource) else None,
        )

    def restore(self, state: Mapping[str, Any], strict: bool) -> list[str]:
        """Move to ``state``, and return what has changed since it was saved."""
        plan, saved, mix = self._plan, state['sources'], state['mix']
        changes = [
            f'source {name!r} was removed' for name in saved if name not in plan.sources
        ]
        for name, source in plan.sources.items():
            if name in saved:
                changes += self._restore_source(source, saved[name], strict)
            else:
                changes.append(f'source {name!r} was added')
        if list(saved) != list(plan.sources) and set(saved) == set(plan.sources):
            changes.append(f'the order of the sources was {list(saved)}')
        if mix['settings'] != self._mix_settings:
            changes.append(
                f'the mix went from {mix["settings"]} to {self._mix_settings}'
            )

        plan.iteration, plan.steps = state['iter'], state['steps']
        if mix['settings'] == self._mix_settings and list(saved) == list(plan.sources):
            plan.memory, plan.shares = mix['memory'], mix['shares']
        elif mix['shares'] is not None:
            changes.append("the config's weights replace those from set_weights")
        return changes

    def _restore_source(
        self, source: Source, saved: Mapping[str, Any], strict: bool
    ) -> list[str]:
        source.position = Position(saved['passes'], saved['batches'], saved['samples'])
        resized = ' and '.join(
            f'its {label} went from {saved[key]} to {self._sizes[source.name][key]}'
            for key, label in dict(rows='size', global_batch='global batch').items()
            if saved[key] != self._sizes[source.name][key]
        )
        if resized and strict:
            raise CheckpointError(
                f'cannot resume source {source.name!r}: {resized}. Undo that, or set '
                'strict_resume=False in train_cfg to start it on a new pass.'
            )
        if resized:
            source.position.begin_new_pass()
            return [f'source {source.name!r} starts a new pass, since {resized}']
        source.bad_rows.rows = set(saved['bad_rows'])
        if isinstance(source, StreamSource):
            source.load_state(saved['stream'])
        return []

    def restore_stock(self, iteration: int) -> None:
        """Move to where ``iteration`` iterations of a stock loop have left main."""
        plan, main = self._plan, self._plan.main
        plan.iteration = plan.steps = iteration
        passes, batches = divmod(iteration, main.pass_length or iteration + 1)
        per_batch = main.global_batch or 0
        per_pass = min(main.rows or 0, per_batch * (main.pass_length or 0))
        main.position = Position(
            passes, batches, passes * per_pass + batches * per_batch
        )
        if isinstance(main, StreamSource):
            main.load_state(None)
