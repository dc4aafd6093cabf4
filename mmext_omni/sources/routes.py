"""Which task of a model each source and each set belongs to."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from mmengine.config import Config
from torch import nn

from ..errors import ConfigError, listed, log
from ..toolboxes.common.models import unwrapped
from .like import LIKE

_NO_LETTERS = re.compile(r'[\W_]+')


@dataclass(frozen=True)
class Task:
    """What is known of a task, besides its model."""

    #: The toolbox among whose names it is built and run.
    scope: str | None = None
    #: The config that it is ``like``.
    file: Config | None = None
    load_from: str | None = None
    #: Its ``like``, as it was written.
    like: str | None = None
    #: Its model's config, or its model if that came built.
    model: object = None


@dataclass(frozen=True)
class Routes:
    """By default, those of a plain model. ``None`` names the stock set.

    Args:
        tasks: By name, with the main task first.
        given: The user's ``routes``.
        sources: The names of the training sources, main first.
        shared: The paths at which other tasks use the main task's modules.
    """

    tasks: Mapping[str, Task] = field(default_factory=lambda: dict(main=Task()))
    given: Mapping[str, str] = field(default_factory=dict)
    sources: Sequence[str] = ('main',)
    shared: Sequence[str] = ()

    @property
    def main(self) -> str:
        return next(iter(self.tasks))

    def task_of(self, name: str | None) -> str:
        """The task that a source or a set goes to."""
        task = name and self.given.get(name, name)
        return task if task and task in self.tasks else self.main

    def lead(self, task: str, names: Iterable[str]) -> str | None:
        """Of ``names``, the task's main one: its namesake, or else its first."""
        own = [name for name in names if self.task_of(name) == task]
        return task if task in own and task != self.main else next(iter(own), None)

    def source_of(self, name: str | None) -> str | None:
        """The source that a set stands for: its namesake, or its task's main one."""
        is_source = name in self.sources
        return name if is_source else self.lead(self.task_of(name), self.sources)

    def is_foreign(self, name: str | None) -> bool:
        """Whether it goes to a task of another toolbox than the main task's."""
        return self.tasks[self.task_of(name)].scope != self.tasks[self.main].scope

    def check_entry(self, name: str | None, entry: object) -> None:
        """Object if it was made for another task than it would go to by default."""
        if not isinstance(entry, Mapping) or name in self.given:
            return
        task, scope = self.task_of(name), entry.get('_scope_')
        like = entry.get(LIKE, {}).get('like')
        of_toolbox = [n for n, one in self.tasks.items() if one.scope == scope]
        of_file = [n for n, t in self.tasks.items() if t.file and t.like == like]
        if (like or scope) and of_toolbox and task not in of_toolbox:
            raise ConfigError(f'it is of {scope}, {_misrouted(name, of_toolbox, task)}')
        if of_file and task not in of_file:
            raise ConfigError(f'it is like {like!r}, {_misrouted(name, of_file, task)}')

    def _check_name(self, name: str) -> None:
        """Refuse a name that speaks of one task, and would go to the main one."""
        if name in self.given or name in self.tasks or name == self.sources[0]:
            return
        words = f'_{_NO_LETTERS.sub("_", name.casefold())}_'
        spoken = [
            x for x in self.tasks if f'_{_NO_LETTERS.sub("_", x.casefold())}_' in words
        ]
        if spoken and self.main not in spoken:
            raise ConfigError(
                f'{name!r} is named after task {spoken[0]!r}, but would go to task '
                f'{self.main!r}. Say which is meant: give the model '
                f'routes={{{name!r}: {spoken[0]!r}}}.'
            )

    def check_names(self, names: Collection[str]) -> None:
        """Refuse any of the run's sources and sets that a slip may send astray."""
        for name in names:
            self._check_name(name)
        unrouted = [
            x for x in names if x not in (*self.given, *self.tasks, self.sources[0])
        ]
        if unknown := [name for name in self.given if name not in names]:
            if unrouted:
                raise ConfigError(
                    f'routes names {listed(unknown)}, which this run lacks, while '
                    f'{listed(unrouted)} would go to task {self.main!r}. Mend the key, '
                    'or remove it.'
                )
            log(f'routes names {unknown}, but this run has no such source or set.')


def _misrouted(name: str | None, fit: Sequence[str], task: str) -> str:
    route = f', or give the model routes={{{name!r}: {fit[0]!r}}}' if name else ''
    return (
        f'as task {fit[0]!r} is, but would go to task {task!r}. Name it {fit[0]!r}'
        f'{route}.'
    )


class Routed(nn.Module):
    """A model that holds a whole model for each task."""

    routes: Routes

    @property
    def tells_sources_apart(self) -> bool:
        """Whether it matters to it which source a batch is from."""
        raise NotImplementedError

    def model_for(self, name: str | None) -> Any:
        """The model of the task that a source or a set goes to."""
        raise NotImplementedError

    @property
    def task_models(self) -> Mapping[str, Any]:
        """The model of each task."""
        raise NotImplementedError

    def serving(self, name: str | None) -> AbstractContextManager[None]:
        """Inside, that model is ready for the batches of ``name``."""
        raise NotImplementedError

    def take_sources(self, names: Sequence[str]) -> None:
        """Learn the training sources, main first, and refuse any that do not fit."""
        raise NotImplementedError

    def lacking_weights(self, task: str) -> Sequence[str]:
        """The parameters of a task that the checkpoint loaded last did not have."""
        raise NotImplementedError

    def note_training(self) -> None:
        """Say that it is trained, after which it lacks no weights."""
        raise NotImplementedError

    def adapt_own_files(self, adapt: Callable[[str, dict[str, Any]], None]) -> None:
        """Call ``adapt`` with a task and its own checkpoint, before that is loaded."""
        raise NotImplementedError


def routes_of(model: nn.Module) -> Routes:
    """Those of any model."""
    return inner.routes if isinstance(inner := unwrapped(model), Routed) else Routes()


def model_for(model: nn.Module, name: str | None) -> Any:
    """``Routed.model_for``, of any model."""
    inner = unwrapped(model)
    return inner.model_for(name) if isinstance(inner, Routed) else inner


def serving(model: nn.Module, name: str | None) -> AbstractContextManager[None]:
    """``Routed.serving``, of any model."""
    inner = unwrapped(model)
    return inner.serving(name) if isinstance(inner, Routed) else nullcontext()
