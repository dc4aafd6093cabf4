"""Routes each source and each set to a task of the model. A plain model has one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS
from torch import nn

from ..compat.modules import unwrapped
from ..extension import MultiTaskModel
from ..utils.settings import type_name


@dataclass(frozen=True)
class Task:
    """What is known of a task, besides its built model.

    Args:
        scope: The registry scope of the toolbox in which the task is built and run.
        file: The config that it is ``like``.
        load_from: The checkpoint that its weights start from.
        like: Its ``like``, as it was written.
        model: Its model's config, or its model if that came built.
        config_path: The keys that lead from the config's ``model`` to this task's.
        key_prefix: The prefix of the task's own weights in a checkpoint.
    """

    scope: str | None = None
    file: Config | None = None
    load_from: str | None = None
    like: str | None = None
    model: object = None
    config_path: tuple[str, ...] = ()
    key_prefix: str = ''


@dataclass(frozen=True)
class Routes:
    """A model's tasks, and the task that each source and set goes to.

    Where a method takes a name, ``None`` means the main set.

    Args:
        tasks: The tasks by name, with the main task first.
        given: The task of each source or set that the user has routed.
        sources: The names of the training sources, main first.
        shared: The paths at which other tasks use the main task's weights.
    """

    tasks: Mapping[str, Task] = field(default_factory=lambda: dict(main=Task()))
    given: Mapping[str, str] = field(default_factory=dict)
    sources: Sequence[str] = ('main',)
    shared: Sequence[str] = ()

    @property
    def main(self) -> str:
        """The name of the main task."""
        return next(iter(self.tasks))

    def task_of(self, name: str | None) -> str:
        """Return the task that a source or a set goes to."""
        task = self.given.get(name, name) if name else None
        return task if task and task in self.tasks else self.main

    def main_source(self, task: str, names: Iterable[str]) -> str | None:
        """Pick a task's main source from ``names``: its namesake, or else its first."""
        routed = [name for name in names if self.task_of(name) == task]
        if task in routed and task != self.main:
            return task
        return next(iter(routed), None)

    def source_of(self, name: str | None) -> str | None:
        """Return the source that a set stands for: its namesake, or its task's main."""
        if name in self.sources:
            return name
        return self.main_source(self.task_of(name), self.sources)

    def is_foreign(self, name: str | None) -> bool:
        """Return whether a source or a set goes to a task of another toolbox."""
        return self.tasks[self.task_of(name)].scope != self.tasks[self.main].scope

    def check_entry(self, name: str | None, entry: object) -> None:
        """Refuse an entry that was written for another task than it is routed to."""


def routes_of(model: nn.Module) -> Routes:
    """Return the routes of any model, wrapped or not."""
    inner = unwrapped(model)
    return inner.routes if isinstance(inner, MultiTaskModel) else Routes()


def model_for(model: nn.Module, name: str | None) -> Any:
    """Return the unwrapped model that takes the batches of a source or a set."""
    inner = unwrapped(model)
    if isinstance(inner, MultiTaskModel):
        return inner.task_models[inner.routes.task_of(name)]
    return inner


def serving(model: nn.Module, name: str | None) -> AbstractContextManager[None]:
    """Ready any model for a source's or a set's batches, in a ``with`` block."""
    inner = unwrapped(model)
    return inner.serving(name) if isinstance(inner, MultiTaskModel) else nullcontext()


def multi_task_class(cfg: object) -> type[MultiTaskModel] | None:
    """Return the class that a model's config names, if that has several tasks."""
    kind = MODELS.module_dict.get(type_name(cfg)) if isinstance(cfg, Mapping) else None
    is_multi_task = isinstance(kind, type) and issubclass(kind, MultiTaskModel)
    return kind if is_multi_task else None
