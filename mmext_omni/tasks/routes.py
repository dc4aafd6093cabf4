"""``TaskRoutes``: refuses a source or a set that seems routed to the wrong task."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..sources.like import LIKE
from ..sources.routes import Routes
from ..utils.errors import ConfigError, log, quote_some

_NO_LETTERS = re.compile(r'[\W_]+')


@dataclass(frozen=True)
class TaskRoutes(Routes):
    """The routes of an ``OmniModel``."""

    def check_entry(self, name: str | None, entry: object) -> None:
        if not isinstance(entry, Mapping) or name in self.given:
            return
        task, scope = self.task_of(name), entry.get('_scope_')
        like = entry.get(LIKE, {}).get('like')
        of_toolbox = [n for n, t in self.tasks.items() if t.scope == scope]
        of_file = [n for n, t in self.tasks.items() if t.file and t.like == like]
        if (like or scope) and of_toolbox and task not in of_toolbox:
            self._refuse(name, f'has a dataset of {scope}', of_toolbox[0])
        if of_file and task not in of_file:
            self._refuse(name, f'is like {like!r}', of_file[0])

    def _refuse(self, name: str | None, reason: str, meant: str) -> None:
        route = f', or set model.routes={{{name!r}: {meant!r}}}' if name else ''
        raise ConfigError(
            f'it {reason}, which belongs to task {meant!r}, but is routed to task '
            f'{self.task_of(name)!r}. Rename it {meant!r}{route}.'
        )

    def _check_name(self, name: str) -> None:
        """Refuse a name that mentions another task, but would go to the main task."""
        if name in self.given or name in self.tasks or name == self.sources[0]:
            return
        words = f'_{_NO_LETTERS.sub("_", name.casefold())}_'
        mentioned = [
            task
            for task in self.tasks
            if f'_{_NO_LETTERS.sub("_", task.casefold())}_' in words
        ]
        if mentioned and self.main not in mentioned:
            raise ConfigError(
                f'{name!r} is named after task {mentioned[0]!r}, but would go to task '
                f'{self.main!r}. Say which is meant: give the model '
                f'routes={{{name!r}: {mentioned[0]!r}}}.'
            )

    def check_names(self, names: Collection[str]) -> None:
        """Refuse any of the run's sources and sets that seems wrongly routed."""
        for name in names:
            self._check_name(name)
        unrouted = [
            name
            for name in names
            if name not in (*self.given, *self.tasks, self.sources[0])
        ]
        if unknown := [name for name in self.given if name not in names]:
            if unrouted:
                raise ConfigError(
                    f'routes names {quote_some(unknown)}, which this run lacks, while '
                    f'{quote_some(unrouted)} would go to task {self.main!r}. '
                    'Mend the key, or remove it.'
                )
            log(f'routes names {unknown}, but this run has no such source or set.')
