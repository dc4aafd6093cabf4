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
    """Saves and restores each hook that has ``state_dict`` and ``load_state_dict``.

    A hook's key is its class name, and its number among the hooks of that class.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        #: The loaded states, until ``restore`` gives them to the hooks.
        self._loaded: Settings | None = None
        self._hooks_are_ready = False

    def hooks(self) -> dict[str, Stateful]:
        """Return the hooks that have a state, by their keys."""
        found = {}
        counts = Counter[str]()
        for hook in self._runner.hooks:
            if isinstance(hook, Stateful):
                name = type_name(hook)
                counts[name] += 1
                found[f'{name} {counts[name]}'] = hook
        return found

    def state_dict(self) -> Settings:
        if not self._hooks_are_ready:
            return self._loaded or {}
        states = {}
        for key, hook in self.hooks().items():
            try:
                states[key] = serialize_state(hook.state_dict(), f'hook {key}')
            except Exception as error:  # which must not cost the run its checkpoint
                log(f'Hook {key} is not saved: {describe_error(error)}', logging.ERROR)
        return states

    def load_state_dict(self, states: Settings) -> None:
        self._loaded = states

    def restore(self) -> None:
        """Give each hook its loaded state.

        Call it after ``before_train``, in which a hook may build or reset its state.
        """
        loaded, self._loaded = self._loaded, None
        self._hooks_are_ready = True
        if loaded is None:
            self._check_can_be_saved()
            return
        hooks = self.hooks()
        if added := [key for key in hooks if key not in loaded]:
            log(f'The checkpoint has no state of hook {", ".join(added)}.')
        if removed := [key for key in loaded if key not in hooks]:
            log(f"The run has no hook {', '.join(removed)} for the checkpoint's state.")
        for key, hook in hooks.items():
            if (state := deserialize_state(loaded.get(key), f'hook {key}')) is not None:
                _restore(key, hook, state)

    def _check_can_be_saved(self) -> None:
        hooks = self._runner.hooks
        if self._runner.iter or not any(
            isinstance(hook, CheckpointHook) for hook in hooks
        ):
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
            f'cannot resume: hook {key} does not take its state '
            f'({describe_error(error)}). Fix its load_state_dict, or rename its class '
            'to start it afresh.'
        ) from error


class EarlyStoppingState:
    """Each ``EarlyStoppingHook``'s state before the last validation, and its result.

    ``save_best`` saves before the hooks have counted a result. Counting it on resume
    also ends a run that it had ended.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._recorded_counts: list[dict[str, Any]] | None = None

    def note(self, metrics: Settings | None) -> None:
        """Record each hook's count, with its result in ``metrics``.

        Call it before the hooks see ``metrics``, and with ``None`` once training goes
        on.
        """
        self._recorded_counts = None if metrics is None else self._counts(metrics)

    def state_dict(self) -> list[dict[str, Any]]:
        return self._recorded_counts or self._counts({})

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        self._recorded_counts = list(states)
        for hook, state in zip(self._hooks(), states):
            if state['monitor'] == hook.monitor:
                hook.wait_count = state['wait_count']
                if state['best_score'] is not None:  # or its measure has changed
                    hook.best_score = state['best_score']
                if (result := state['uncounted']) is not None:
                    hook.after_val_epoch(self._runner, {hook.monitor: result})

    def _hooks(self) -> list[EarlyStoppingHook]:
        return [
            hook for hook in self._runner.hooks if isinstance(hook, EarlyStoppingHook)
        ]

    def _counts(self, metrics: Settings) -> list[dict[str, Any]]:
        counts = []
        for hook in self._hooks():
            key = hook.monitor
            counts.append(
                dict(
                    monitor=key,
                    wait_count=hook.wait_count,
                    best_score=float(hook.best_score),
                    uncounted=float(metrics[key]) if key in metrics else None,
                )
            )
        return counts
