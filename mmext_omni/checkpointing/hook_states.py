"""Saves the state of a run's hooks, mmengine's ``EarlyStoppingHook`` included."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mmengine.hooks import CheckpointHook, EarlyStoppingHook
from mmengine.runner import Runner

from ..state.format import Stateful
from ..state.serialization import (
    check_can_serialize,
    deserialize_state,
    serialize_state,
)
from ..utils.errors import CheckpointError, describe_error, log
from ..utils.settings import Settings, type_name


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
                states[key] = serialize_state(hook.state_dict(), f'hook {key}')
            except Exception as error:  # which must not cost the run its checkpoint
                log(f'Hook {key} is not saved: {describe_error(error)}', logging.ERROR)
        return states

    def load_state_dict(self, states: Settings) -> None:
        self._held = states

    def restore(self) -> None:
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
            if (state := deserialize_state(held.get(key), f'hook {key}')) is not None:
                _restore(key, hook, state)

    def _check_can_be_saved(self) -> None:
        hooks = self._runner.hooks
        if self._runner.iter or not any(isinstance(h, CheckpointHook) for h in hooks):
            return
        for key, hook in self.hooks().items():
            state = None
            with suppress(Exception):  # it may have none before its first iteration
                state = hook.state_dict()
            check_can_serialize(state, f'hook {key}')


def _restore(key: str, hook: Stateful, state: object) -> None:
    try:
        hook.load_state_dict(state)
    except Exception as error:
        raise CheckpointError(
            f'cannot resume: hook {key} does not take its state ({describe_error(error)}). '
            'Mend its load_state_dict, or rename its class to start it afresh.'
        ) from error


class EarlyStoppingState:
    """Each hook's count before the latest validation, and that one's result.

    ``save_best`` saves before the hooks have counted a result. Counting it on resume
    also ends a run that it had ended.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._noted: list[dict[str, Any]] | None = None

    def note(self, metrics: Settings | None) -> None:
        """Call before the hooks see ``metrics``; with ``None`` as training goes on."""
        self._noted = None if metrics is None else self._counts(metrics)

    def state_dict(self) -> list[dict[str, Any]]:
        return self._noted or self._counts({})

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        self._noted = list(states)
        for hook, state in zip(self._hooks(), states):
            if state['monitor'] == hook.monitor:
                hook.wait_count = state['wait_count']
                if state['best_score'] is not None:  # or its measure has changed
                    hook.best_score = state['best_score']
                if (result := state['uncounted']) is not None:
                    hook.after_val_epoch(self._runner, {hook.monitor: result})

    def _hooks(self) -> list[EarlyStoppingHook]:
        return [h for h in self._runner.hooks if isinstance(h, EarlyStoppingHook)]

    def _counts(self, metrics: Settings) -> list[dict[str, Any]]:
        return [
            dict(
                monitor=(key := hook.monitor),
                wait_count=hook.wait_count,
                best_score=float(hook.best_score),
                uncounted=float(metrics[key]) if key in metrics else None,
            )
            for hook in self._hooks()
        ]
