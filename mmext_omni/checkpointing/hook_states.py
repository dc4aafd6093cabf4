"""The states of the hooks that have ``state_dict`` and ``load_state_dict``."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ..errors import CheckpointError, describe, log
from ..settings import Settings, type_name
from .sealed import check_can_seal, seal, unseal


@runtime_checkable
class Stateful(Protocol):
    """A part of the run that saves itself."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class HookStates:
    """Knows each hook by its class, and its number among the hooks of that class."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        #: What was loaded, until the hooks get it.
        self._held: Settings | None = None
        self._hooks_are_ready = False

    def hooks(self) -> dict[str, Stateful]:
        """By their key."""
        found, counts = {}, Counter[str]()
        for hook in self._runner.hooks:
            if isinstance(hook, Stateful):
                name = type_name(hook)
                counts[name] += 1
                found[f'{name} {counts[name]}'] = hook
        return found

    def state_dict(self) -> Settings:
        if not self._hooks_are_ready:
            return self._held or {}
        states = {}
        for key, hook in self.hooks().items():
            try:
                states[key] = seal(hook.state_dict(), f'hook {key}')
            except Exception as error:  # which must not cost the run its checkpoint
                log(f'Hook {key} is not saved: {describe(error)}', logging.ERROR)
        return states

    def load_state_dict(self, states: Settings) -> None:
        self._held = states

    def hand_over(self) -> None:
        """Call after ``before_train``, in which a hook may build or reset its state."""
        held, self._held, self._hooks_are_ready = self._held, None, True
        if held is None:
            self._check_can_be_saved()
            return
        hooks = self.hooks()
        if fresh := [key for key in hooks if key not in held]:
            log(f'The checkpoint has no state of hook {", ".join(fresh)}.')
        if gone := [key for key in held if key not in hooks]:
            log(f"The run has no hook {', '.join(gone)} for the checkpoint's state.")
        for key, hook in hooks.items():
            if (state := unseal(held.get(key), f'hook {key}')) is not None:
                _restore(key, hook, state)

    def _check_can_be_saved(self) -> None:
        hooks = self._runner.hooks
        if self._runner.iter or not any(isinstance(h, CheckpointHook) for h in hooks):
            return
        for key, hook in self.hooks().items():
            state = None
            with suppress(Exception):  # it may have none before its first iteration
                state = hook.state_dict()
            check_can_seal(state, f'hook {key}')


def _restore(key: str, hook: Stateful, state: object) -> None:
    try:
        hook.load_state_dict(state)
    except Exception as error:
        raise CheckpointError(
            f'cannot resume: hook {key} does not take its state ({describe(error)}). '
            'Mend its load_state_dict, or rename its class to start it afresh.'
        ) from error
