"""The classes of a whole run, for the loops and the tools alike."""

from __future__ import annotations

from ..utils.errors import ConfigError, error_context, quote_some
from .building import BuiltDataset, build, check_masks
from .choosing import UNION, SourceNames, choose_classes
from .class_list import ClassList
from .entry import DatasetEntry
from .matching import ClassMap, match
from .model import TaskModel
from .opened import OpenedDataset
from .table import ClassTable, Column
from .task_lists import TaskLists, source_names_of
from .training import DatasetOpener, LoadPolicy, TrainingSetup


class RunClasses:
    """Gives each task its classes, checks datasets against them, and builds datasets.

    Args:
        training: What the config says about training.
        access: Which datasets this program may load.
    """

    def __init__(self, training: TrainingSetup, access: LoadPolicy) -> None:
        self.training, self._policy = training, access
        self._opener = DatasetOpener(access)
        self._lists = TaskLists(training, self._opener)
        #: The task and the column of each dataset, by ``(is_set, name)``.
        self._columns: dict[tuple[bool, str], tuple[str, Column]] = {}

    @property
    def unread(self) -> dict[str, str]:
        """Why a dataset's names could not be read, by its title."""
        return self._opener.unread

    @property
    def class_maps(self) -> list[ClassMap]:
        """The maps of the datasets that have been matched so far."""
        columns = (column for _, column in self._columns.values())
        return [column.class_map for column in columns if column.class_map]

    @property
    def source_maps(self) -> dict[str, ClassMap]:
        """The maps of those training sources whose labels go by name."""
        return {m.entry.name: m for m in self.class_maps if not m.entry.is_set}

    def of_task(
        self, task: str, stand_in: SourceNames | None = None
    ) -> ClassList | None:
        """Return a task's classes; ``None`` if nothing names them.

        Args:
            task: The task's name.
            stand_in: A set's names, used if neither training data nor a checkpoint
                gives any.
        """
        self._lists.settle_from_sources(task, self._policy.may_load)
        if not self._lists.is_settled(task) and self._policy.read_meta is not None:
            self._lists.settle_without_sources(task, self._policy.read_meta(), stand_in)
        return self._lists.get(task)

    def follows_names(self, task: str) -> bool:
        """Return ``False`` if the config says to take main's numbers as they are."""
        sources = self.training.sources_of(task)
        return (
            self._lists.is_chosen(task) or not sources or not sources[0].keeps_numbers
        )

    def check_sources(self) -> None:
        """Refuse sources and heads that do not fit, before any annotations load."""
        sources = [self._opener.open_source(e, False) for e in self.training.sources]
        for task in self.training.groups:
            self._lists.settle_from_sources(task, may_load=False)
        for opened in filter(None, sources):
            self._check(
                opened, reads_masks=opened.entry.name not in self._policy.needed
            )

    def check_set(self, entry: DatasetEntry, runs: bool = False) -> ClassMap | None:
        """Refuse a set that does not fit, if its names can be read, and return its map.

        Args:
            entry: The set.
            runs: Whether the set is going to be scored, so that datasets may be loaded.
        """
        may_load = runs and self._lists.get(entry.task) is not None
        opened = self._opener.try_to_open(entry, may_load)
        if opened is None:
            return None
        if not runs:
            return self._check(opened, reads_masks=True)
        with error_context(entry.title):
            return self._match(opened)

    def has_opened(self, name: str) -> bool:
        """Return whether the names of a training source could be read."""
        return name in self._opener.sources

    def build_source(self, name: str) -> BuiltDataset:
        """Return the dataset of a training source, with the labels of its task."""
        opened = self._opener.sources[name]
        return build(opened, self._match(opened))

    def build(self, entry: DatasetEntry) -> BuiltDataset:
        """Return the dataset of a set, or of a loader that replaces main's."""
        opened = OpenedDataset(entry)
        return build(opened, self._match(opened))

    def table(self) -> ClassTable:
        """Return the table of each task's classes and the datasets matched so far."""
        tasks = {}
        for owner, group in self.training.groups.items():
            columns = [
                column for task, column in self._columns.values() if task in group
            ]
            if classes := self._lists.get(owner):
                tasks[owner] = classes, columns
        return ClassTable(tasks)

    def _check(self, opened: OpenedDataset, reads_masks: bool) -> ClassMap | None:
        if not self._lists.is_settled(opened.entry.task):
            return None
        with error_context(opened.entry.title):
            class_map = self._match(opened)
            if class_map and reads_masks:
                check_masks(class_map)
        return class_map

    def _match(self, opened: OpenedDataset) -> ClassMap | None:
        entry = opened.entry
        named = source_names_of([opened])
        model = self.training.models[entry.task]
        classes = self._classes_for(opened)
        if not self._lists.is_settled(entry.task) and self._policy.read_meta is None:
            # A preview may know no list, and must still know which rows are dropped.
            if named and not entry.is_set and None in entry.renames.values():
                return match(opened, choose_classes(UNION, named, model.void))
            return None
        if self._lists.has_only_numbers(entry.task):
            _refuse_names_beside_numbers(opened)
        class_map = None
        if model.has_classes and not _picks_own_keypoints(model, opened, classes):
            class_map = match(opened, classes)
        column = Column(entry.name, class_map)
        self._columns[entry.is_set, entry.name] = entry.task, column
        return class_map

    def _classes_for(self, opened: OpenedDataset) -> ClassList | None:
        entry, named = opened.entry, source_names_of([opened])
        is_asked = entry.labels is not None or self._lists.is_chosen(entry.task)
        if not (named or is_asked or any(naming.target for naming in opened.namings)):
            return self._lists.get(entry.task)  # no reason to load the training data
        is_main_task = self.training.owner(entry.task) == self.training.main_task
        may_stand_in = entry.is_main if is_main_task else entry.labels is None
        return self.of_task(entry.task, named[0] if named and may_stand_in else None)


def _refuse_names_beside_numbers(opened: OpenedDataset) -> None:
    has_names = any(naming.names and naming.target for naming in opened.namings)
    if has_names and not opened.entry.is_main and not opened.entry.keeps_numbers:
        raise ConfigError(
            'its labels have names, but those of the main source have none, so they '
            "cannot be matched. Give main's dataset metainfo=dict(classes=...), or say "
            "labels='own' here if both are numbered alike."
        )


def _picks_own_keypoints(
    model: TaskModel, opened: OpenedDataset, classes: ClassList | None
) -> bool:
    """Return whether mmpose itself cuts the model's outputs down to a set's points."""
    entry, places = opened.entry, model.output_keypoints
    if not entry.is_set or entry.keeps_numbers or places is None or classes is None:
        return False
    picked = tuple(classes.names[place] for place in places)
    if any(naming.names != picked for naming in opened.namings):
        raise ConfigError(
            f"the model's output_keypoint_indices pick {quote_some(picked)}, which "
            'are not its keypoints. Remove them from test_cfg: each set then gets its '
            'own, by name.'
        )
    return True
