"""The training sources of a config, and the reading of their names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

from ..toolboxes.common.datasets import missing_path
from ..utils.errors import ConfigError, describe_error_briefly, error_context
from ..utils.seeding import preserve_generators
from ..utils.settings import Settings
from .entry import DatasetEntry
from .model import TaskModel
from .opened import NotLoaded, OpenedDataset


@dataclass(frozen=True)
class TrainingSetup:
    """What a config says about training, as far as classes depend on it.

    Tasks that share a head share a list of classes, which their first task *owns*.

    Args:
        models: The model of each task, with the main task first.
        shared: The paths at which the other tasks use the main task's modules.
        sources: The training sources, in their order.
        classes: ``train_cfg.classes``.
        is_omni: Whether an Omni loop trains, and so maps the sources' labels.
    """

    models: Mapping[str, TaskModel]
    shared: Sequence[str] = ()
    sources: Sequence[DatasetEntry] = ()
    classes: object = None
    is_omni: bool = False

    @property
    def main_task(self) -> str:
        """The name of the main task."""
        return next(iter(self.models))

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The tasks that share each class list, by the list's owner."""
        main, *others = self.models
        sharing = [t for t in others if self.models[t].shares_head(self.shared)]
        return {main: [main, *sharing], **{t: [t] for t in others if t not in sharing}}

    def owner(self, task: str) -> str:
        """Return the task that owns the class list of ``task``."""
        return task if task in self.groups else self.main_task

    def sources_of(self, task: str) -> list[DatasetEntry]:
        """Return the sources that train a task's list, with its main source first."""
        owner = self.owner(task)
        entries = [entry for entry in self.sources if self.owner(entry.task) == owner]
        return sorted(
            entries, key=lambda e: not (e.is_main_of_task and e.task == owner)
        )


@dataclass(frozen=True)
class LoadPolicy:
    """How far a program may go to learn the names of the training sources.

    Args:
        needed: The sources that the program will build. Their data must be there.
        wanted: The sources to load if their data is there.
        may_load: Whether other sources may be loaded, if a list needs their names.
        read_meta: Returns the ``meta`` of the checkpoint that is scored, or ``{}``.
            ``None`` if nothing is scored, so that no class list is needed.
    """

    needed: Collection[str] = ()
    wanted: Collection[str] = ()
    may_load: bool = True
    read_meta: Callable[[], Settings] | None = None


class DatasetOpener:
    """Opens a run's datasets as far as ``access`` allows, and each source only once.

    Attributes:
        sources: The training sources that are open, by name.
        unread: Why a dataset's names could not be read, by its title.
    """

    def __init__(self, access: LoadPolicy) -> None:
        self._policy = access
        self.sources: dict[str, OpenedDataset] = {}
        self.unread: dict[str, str] = {}

    def open_source(self, entry: DatasetEntry, may_load: bool) -> OpenedDataset | None:
        """Open a training source; ``None`` if it is not needed, and cannot be read."""
        if entry.name in self.sources:
            return self.sources[entry.name]
        if entry.name in self._policy.needed:
            # Main draws random numbers as in the stock loop. The other sources must
            # not, or the initial weights would change.
            generators = nullcontext() if entry.is_main else preserve_generators()
            with error_context(entry.title), generators:
                self.sources[entry.name] = OpenedDataset(entry)
        else:
            may_load = may_load or entry.name in self._policy.wanted
            if opened := self.try_to_open(entry, may_load):
                self.sources[entry.name] = opened
        return self.sources.get(entry.name)

    def try_to_open(self, entry: DatasetEntry, may_load: bool) -> OpenedDataset | None:
        """Open a dataset that the program can do without, and that may be missing."""
        is_optional = not (may_load or self._policy.may_load)
        path = missing_path(entry.dataset) if is_optional else None
        if path:
            self.unread[entry.title] = f'there is no {path}'  # spares a slow import
            return None
        try:
            with preserve_generators():
                opened = OpenedDataset(entry, may_load)
        except ConfigError as error:
            raise ConfigError(f'{entry.title}: {error}') from error
        except Exception as error:
            is_explained = isinstance(error, NotLoaded)
            self.unread[entry.title] = (
                str(error) if is_explained else describe_error_briefly(error)
            )
            return None
        self.unread.pop(entry.title, None)
        return opened
