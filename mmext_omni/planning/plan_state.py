"""A plan's cursor in a checkpoint, and how it carries over to a changed config."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ..sources.source import IndexedSource
from ..sources.train_spec import TrainSpec
from ..utils.errors import CheckpointError
from ..utils.settings import Settings, fingerprint, same_settings
from .cursor import Cursor, Position
from .plan import Plan

_SIZES = dict(rows='size', global_batch='global batch')


class PlanState:
    """Saves and restores the cursor of ``plan``.

    It records sizes as the config gave them, since a resumed run starts from the
    config too, whatever hooks have swapped in since.

    Args:
        plan: The plan, as it was built from the config.
        spec: The train loop's settings.
    """

    def __init__(self, plan: Plan, spec: TrainSpec) -> None:
        self._plan = plan
        self._mix_settings = fingerprint(spec.mix_config)
        self._strict = spec.strict_resume
        self._order_is_stated = spec.source_order is not None
        self._sizes = {
            name: {key: getattr(source, key) for key in _SIZES}
            for name, source in plan.sources.items()
        }
        #: The sources that may start a new pass at another size, even under
        #: ``strict_resume``.
        self.may_be_resized: Collection[str] = ()
        #: The sources whose data differ from those of the state that is loaded next.
        self.replaced: Collection[str] = ()
        #: What differed from the state that was loaded last.
        self.changes: list[str] = []
        #: The sources that go on from where that state had them.
        self.carried_over: list[str] = []
        #: Where that state had those, even if it is past the end of their pass now.
        self.stored: dict[str, Position] = {}

    def state_dict(self) -> dict[str, Any]:
        cursor = self._plan.cursor
        mix = dict(memory=cursor.memory, shares=cursor.shares)
        return dict(
            iter=cursor.iteration,
            steps=cursor.steps,
            mix=dict(mix, settings=self._mix_settings),
            sources={
                name: {**self._sizes[name], **cursor.positions[name]._asdict()}
                for name in self._plan.sources
            },
        )

    def load_state_dict(self, state: Settings) -> None:
        plan, saved, mix = self._plan, state['sources'], state['mix']
        names = list(plan.sources)
        self.changes = [f'source {n!r} was removed' for n in saved if n not in names]
        positions = {name: self._position(name, saved.get(name)) for name in names}
        plan.cursor = Cursor(positions, state['iter'], state['steps'])
        kept = (name for name in names if name in saved)
        self.carried_over = [n for n in kept if not self._describe_resize(n, saved[n])]
        self.stored = {name: _position_in(saved[name]) for name in self.carried_over}

        same_mix = same_settings(mix['settings'], self._mix_settings)
        if list(saved) != names and set(saved) == set(names):
            self._handle_reordering(list(saved), same_mix)
        if not same_mix:
            self.changes.append(
                f'the mix went from {mix["settings"]} to {self._mix_settings}'
            )
        if same_mix and list(saved) == list(plan.sources):
            plan.cursor.memory, plan.cursor.shares = mix['memory'], mix['shares']
        elif mix['shares'] is not None:
            self.changes.append("the config's weights replace those from set_weights")

    def assume_stock_loop(self, iteration: int) -> None:
        """Move to where ``iteration`` iterations of a stock loop have left main."""
        plan = self._plan
        positions = dict.fromkeys(plan.sources, Position())
        positions[plan.main.name] = Position.after_batches(iteration, plan.main)
        plan.cursor = Cursor(positions, iteration, iteration)

    def _describe_resize(self, name: str, saved: Settings) -> str:
        """Describe how a source differs from ``saved``; ``''`` if it does not."""
        resized = ' and '.join(
            f'its {word} went from {saved[key]} to {self._sizes[name][key]}'
            for key, word in _SIZES.items()
            if saved[key] != self._sizes[name][key]
        )
        return resized or ('it has other images' if name in self.replaced else '')

    def _position(self, name: str, saved: Settings | None) -> Position:
        if saved is None:
            self.changes.append(f'source {name!r} was added')
            return Position()
        position = _position_in(saved)
        if resized := self._describe_resize(name, saved):
            if self._strict and name not in self.may_be_resized:
                raise CheckpointError(
                    f'cannot resume source {name!r}: {resized}. Undo that, or set '
                    'strict_resume=False in train_cfg to start it on a new pass.'
                )
            self.changes.append(f'source {name!r} starts a new pass, since {resized}')
        source = self._plan.sources[name]
        past_the_end = isinstance(source, IndexedSource) and (
            position.batches >= (source.pass_length or 0)
        )
        return position.on_new_pass() if resized or past_the_end else position

    def _handle_reordering(self, saved: list[str], same_mix: bool) -> None:
        """Keep the saved order of sources if a dump sorted it; else note the change."""
        plan = self._plan
        main, *others = plan.sources
        # As in a dump that has no `source_order`, which format 1's runs have left.
        sorted_away = others == sorted(others) and not self._order_is_stated
        if sorted_away and same_mix and saved[0] == main:
            plan.sources = {name: plan.sources[name] for name in saved}
            self.changes.append(
                f'the config has its sources sorted, as a dumped one does, so they '
                f'keep the order {saved}; source_order sets another'
            )
        else:
            self.changes.append(f'the order of the sources was {saved}')


def _position_in(saved: Settings) -> Position:
    return Position(*(saved[key] for key in Position._fields))
