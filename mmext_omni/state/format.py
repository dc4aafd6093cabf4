"""Carries this package's state through a checkpoint, as versioned plain values.

It travels in the message hub's runtime info. mmengine restores that on resume, never
for ``load_from``, and whether or not the loops have been built yet.
"""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

from mmengine.logging import MessageHub

from ..utils.errors import CheckpointError
from ..utils.settings import Settings
from .migrations import MIGRATIONS

FORMAT_VERSION = 2


def store_state(checkpoint: dict[str, Any], section: str, state: Settings) -> None:
    """Write ``state`` into a checkpoint that is about to be saved."""
    # Not marked as a resumed key, so a stock loop does not pass on a stale copy.
    runtime_info = checkpoint['message_hub']['runtime_info']
    runtime_info[f'omni/{section}'] = {'version': FORMAT_VERSION, **state}


def peek_state(checkpoint: Settings, section: str) -> Settings:
    """Return a section of a checkpoint's state without migrating it, or ``{}``."""
    runtime_info = checkpoint.get('message_hub', {}).get('runtime_info', {})
    return runtime_info.get(f'omni/{section}', {})


def take_state(hub: MessageHub, section: str) -> dict[str, Any] | None:
    """Remove a resumed section of state from ``hub``, and return it migrated.

    Return ``None`` if the run was not resumed with such a section.
    """
    if (state := hub.pop_info(f'omni/{section}')) is None:
        return None
    if state['version'] > FORMAT_VERSION:
        raise CheckpointError(
            f'the checkpoint has format version {state["version"]}, but this '
            f'mmext_omni reads up to {FORMAT_VERSION}. Upgrade it, or take only the '
            'weights, with load_from and without resume.'
        )
    for version in range(state['version'], FORMAT_VERSION):
        migrate = MIGRATIONS.get((version, section), dict)
        state = migrate(state)
    return state


@runtime_checkable
class Stateful(Protocol):
    """A part of the run that saves itself."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...
