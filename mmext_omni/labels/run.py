"""The classes of a whole run: the one place where a task gets its list."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from ..errors import ConfigError, blame, brief, listed
from ..seeding import preserve_generators
from ..settings import Settings
from ..toolboxes.common.datasets import missing_path
from .building import BuiltDataset, build, check_masks
from .choosing import UNION, Contribution, choose_classes, read_choices
from .class_list import ClassList
from .entry import Entry
from .matching import ClassMap, match
from .model import TaskModel, check_heads
from .naming import Naming
from .opened import NotLoaded, OpenedDataset
from .stored import IN_TRUE_ORDER, stored_metainfo
from .table import ClassTable, Column


@dataclass(frozen=True)
class Training:
    """What a config says about training, as far as classes depend on it.

    Args:
        models: By task, the main one first.
        shared: The paths at which the other tasks use the main task's modules.
        sources: In their order.
        classes: ``train_cfg.classes``.
        is_omni: Whether an Omni loop trains it, which maps its labels.
    """

    models: Mapping[str, TaskModel]
    shared: Sequence[str] = ()
    sources: Sequence[Entry] = ()
    classes: object = None
    is_omni: bool = False

    @property
    def groups(self) -> dict[str, list[str]]:
        """The tasks that share a head, and so a list, by the first of them."""
        main, *others = self.models
        sharing = [
            task for task in others if self.models[task].shares_head(self.shared)
        ]
        return {main: [main, *sharing], **{t: [t] for t in others if t not in sharing}}


@dataclass(frozen=True)
class Access:
    """How far a program may go to learn the names of the training sources.

    Args:
        needed: The sources that it will build. They must be there.
        wanted: The sources that it will load if they are there.
        may_load: Whether it may load the others, if a list needs their names.
        read_meta: Gives the ``meta`` of the checkpoint that it scores, or ``{}``.
            ``None`` if it scores nothing, and so can do without a list.
    """

    needed: Collection[str] = ()
    wanted: Collection[str] = ()
    may_load: bool = True
    read_meta: Callable[[], Settings] | None = None


class RunClasses:
    """Gives each task its classes, and builds datasets in them.

    A task's classes come from its training sources. Where those cannot be read, as on a
    machine that only tests, they come from the checkpoint, or else from its first set.

    Attributes:
        unread: Why a dataset's names could not be read, by its title.
    """

    def __init__(self, training: Training, access: Access) -> None:
        self.training, self._access = training, access
        self._groups = training.groups
        self._first_task = {
            t: first for first, group in self._groups.items() for t in group
        }
        with blame('train_cfg'):
            self._choices = read_choices(training.classes, self._groups)
        self._opened: dict[str, OpenedDataset] = {}
        self._lists: dict[str, ClassList | None] = {}
        self._columns: dict[tuple[bool, str], tuple[str, Column]] = {}
        #: The tasks whose main source has labels, and no names for them.
        self._unnamed: set[str] = set()
        self.unread: dict[str, str] = {}

    def check_sources(self) -> None:
        """Refuse training sources and heads that do not fit, before anything is loaded."""
        readable = [e for e in self.training.sources if self._open_source(e, False)]
        for task in self._groups:
            self._settle(task, may_load=False)
        for entry in readable:
            if entry.name not in self._access.needed:
                self._check(self._opened[entry.name])
            elif self._first_task[entry.task] in self._lists:
                with blame(entry.title):
                    self._match(self._opened[entry.name])

    def check_set(self, entry: Entry, runs: bool = False) -> ClassMap | None:
        """Refuse a set that does not fit, if its names can be read, and return its map.

        Args:
            entry: The set.
            runs: Whether it is going to be scored. Datasets may then be loaded for this.
        """
        has_list = self._lists.get(self._first_task[entry.task]) is not None
        opened = self._try_to_open(entry, may_load=runs and has_list)
        if opened is None:
            return None
        if not runs:
            return self._check(opened)
        with blame(entry.title):
            return self._match(opened)

    def has_opened(self, name: str) -> bool:
        """Return whether the names of a training source could be read."""
        return name in self._opened

    def build_source(self, name: str) -> BuiltDataset:
        """Return the dataset of a training source, with the labels of its task."""
        opened = self._opened.pop(name)
        return build(opened, self._match(opened))

    def build(self, entry: Entry) -> BuiltDataset:
        """Return the dataset of a set, or of a loader that replaces main's."""
        opened = OpenedDataset(entry)
        return build(opened, self._match(opened))

    def of_task(
        self, task: str, stand_in: Contribution | None = None
    ) -> ClassList | None:
        """Return a task's classes; ``None`` if nothing names them.

        Args:
            task: Its name.
            stand_in: The names of a set, for want of training data and of a checkpoint.
        """
        first = self._first_task[task]
        self._settle(first, self._access.may_load)
        if first not in self._lists and self._access.read_meta is not None:
            self._settle_without_sources(first, self._access.read_meta(), stand_in)
        return self._lists.get(first)

    def main_source(self, task: str) -> Entry | None:
        """Return the source whose classes a task has by default."""
        first = self._first_task[task]
        return next(
            (e for e in self.training.sources if e.task == first and e.is_lead), None
        )

    def follows_names(self, task: str) -> bool:
        """Return whether anything says that a task's outputs have their list's names."""
        main = self.main_source(task)
        is_chosen = self._choices[self._first_task[task]] is not None
        return is_chosen or main is None or not main.keeps_numbers

    @property
    def class_maps(self) -> list[ClassMap]:
        """Those of the datasets that have been built."""
        return [
            c.class_map for _, c in self._columns.values() if c.class_map is not None
        ]

    def table(self) -> ClassTable:
        """Return each task's classes against the datasets that have been met."""
        tasks = {}
        for first in self._groups:
            columns = [
                column for task, column in self._columns.values() if task == first
            ]
            if classes := self._lists.get(first):
                tasks[first] = classes, columns
        return ClassTable(tasks)

    def _open_source(self, entry: Entry, may_load: bool) -> OpenedDataset | None:
        if entry.name not in self._opened:
            if entry.name in self._access.needed:
                # Main draws as in the stock loop. The others leave the weights alone.
                with (
                    blame(entry.title),
                    nullcontext() if entry.is_main else preserve_generators(),
                ):
                    self._opened[entry.name] = OpenedDataset(entry)
            elif opened := self._try_to_open(
                entry, may_load or entry.name in self._access.wanted
            ):
                self._opened[entry.name] = opened
        return self._opened.get(entry.name)

    def _try_to_open(self, entry: Entry, may_load: bool) -> OpenedDataset | None:
        """Open a dataset that this program can do without, and that may not be there."""
        if not (may_load or self._access.may_load) and (
            path := missing_path(entry.dataset)
        ):
            self.unread[entry.title] = f'there is no {path}'  # spares a slow import
            return None
        try:
            with preserve_generators():
                opened = OpenedDataset(entry, may_load)
        except ConfigError as error:
            raise ConfigError(f'{entry.title}: {error}') from error
        except Exception as error:
            self.unread[entry.title] = (
                str(error) if isinstance(error, NotLoaded) else brief(error)
            )
            return None
        self.unread.pop(entry.title, None)
        return opened

    def _check(self, opened: OpenedDataset) -> ClassMap | None:
        if self._first_task[opened.entry.task] not in self._lists:
            return None
        with blame(opened.entry.title):
            if class_map := self._match(opened):
                check_masks(class_map)
        return class_map

    def _match(self, opened: OpenedDataset) -> ClassMap | None:
        entry, first = opened.entry, self._first_task[opened.entry.task]
        model, namings = self.training.models[entry.task], opened.namings
        own = _contributions([opened])
        says_nothing = entry.labels is None and self._choices[first] is None
        if not own and says_nothing and not any(naming.target for naming in namings):
            classes = self._lists.get(first)  # no reason to load the training data
        else:
            is_main_task = first == next(iter(self._groups))
            stands_in = entry.is_main if is_main_task else entry.labels is None
            classes = self.of_task(first, own[0] if own and stands_in else None)
        if first not in self._lists and self._access.read_meta is None:
            # A preview may know no list, and must still know which rows are dropped.
            drops = own and not entry.is_set and None in entry.renames.values()
            return (
                match(opened, choose_classes(UNION, own, model.void)) if drops else None
            )
        if first in self._unnamed and any(n.names and n.target for n in namings):
            _refuse_without_names(entry)
        is_as_it_is = not model.has_classes or _picks_own_keypoints(
            model, opened, classes
        )
        class_map = None if is_as_it_is else match(opened, classes)
        self._columns[entry.is_set, entry.name] = first, Column(entry.name, class_map)
        return class_map

    def _settle(self, first: str, may_load: bool) -> None:
        """Make a list from a group's training sources, if those that it needs are there."""
        main, choice = self.main_source(first), self._choices[first]
        if first in self._lists or main is None:
            return
        others = [
            entry
            for entry in self._sources_of(first)
            if entry is not main and not entry.keeps_numbers
        ]
        needed = [main, *others] if choice == UNION else [main]
        if not all(self._open_source(entry, may_load) for entry in needed):
            return
        opened = [
            self._opened[e.name] for e in (main, *others) if e.name in self._opened
        ]
        if _contributions(opened[:1]):
            self._choose(first, _contributions(opened), knows_main=True)
            return
        is_labelled = any(naming.names is None for naming in opened[0].namings)
        if choice is None:
            self._lists[first] = None
            has_known_labels = any(naming.target for naming in opened[0].namings)
            if is_labelled and has_known_labels and not main.keeps_numbers:
                self._unnamed.add(first)
        elif choice == UNION or (is_labelled and not main.keeps_numbers):
            raise ConfigError(
                f'train_cfg has classes, but the labels of {main.title} have no names. '
                'Give its dataset metainfo=dict(classes=...).'
            )
        else:
            stated = Contribution(Naming.of(dict(classes=choice)), {})
            self._choose(first, [stated, *_contributions(opened)], knows_main=False)

    def _settle_without_sources(
        self, first: str, meta: Settings, stand_in: Contribution | None
    ) -> None:
        task = None if first == next(iter(self._groups)) else first
        metainfo = stored_metainfo(meta, task, stand_in and stand_in.naming)
        stored = metainfo and Contribution(Naming.of(metainfo), {})
        if stored and stand_in and not meta.get(IN_TRUE_ORDER):
            # A model zoo's words for ImageNet's classes say nothing of its folders.
            is_related = set(stored.naming.listed) & set(stand_in.naming.names or ())
            stored = stored if is_related else None
        if not stored and self._choices[first] == UNION:
            title, reason = next(
                iter(self.unread.items()), ('no source', 'there is none')
            )
            raise ConfigError(
                f"classes='union' needs the names of the training sources, or a checkpoint "
                f'that has them, but {title} cannot be read ({reason}). List the classes '
                'in train_cfg, as classes=[...].'
            )
        if known := stored or stand_in:
            self._choose(first, [known], knows_main=False)

    def _choose(
        self, first: str, contributions: Sequence[Contribution], knows_main: bool
    ) -> None:
        models, several = self.training.models, len(self.training.models) > 1
        has_own_numbers = any(entry.keeps_numbers for entry in self._sources_of(first))
        with blame(f'task {first!r}') if several else nullcontext():
            classes = choose_classes(
                self._choices[first], contributions, models[first].void
            )
        main = self.main_source(first)
        classes = replace(
            classes, voids=main.voids if main else (), knows_main=knows_main
        )
        if self.training.is_omni:
            group = [models[task] for task in self._groups[first]]
            with blame(f'task {first!r}') if several else nullcontext():
                check_heads(group, classes, has_own_numbers)
        self._lists[first] = classes if models[first].has_classes else None

    def _sources_of(self, first: str) -> list[Entry]:
        return [e for e in self.training.sources if self._first_task[e.task] == first]


def _contributions(opened: Sequence[OpenedDataset]) -> list[Contribution]:
    return [
        Contribution(naming, one.entry.renames, one.entry.keeps_numbers)
        for one in opened
        for naming in one.namings
        if naming.names
    ]


def _refuse_without_names(entry: Entry) -> None:
    if not entry.is_main and not entry.keeps_numbers:
        raise ConfigError(
            'its labels have names, but those of the main source have none, so they '
            "cannot be matched. Give main's dataset metainfo=dict(classes=...), or say "
            "labels='own' here if both are numbered alike."
        )


def _picks_own_keypoints(
    model: TaskModel, opened: OpenedDataset, classes: ClassList | None
) -> bool:
    """Return whether mmpose itself cuts the model's outputs down to a set's keypoints."""
    entry, places = opened.entry, model.output_keypoints
    if not entry.is_set or entry.keeps_numbers or places is None or classes is None:
        return False
    picked = tuple(classes.names[place] for place in places)
    if any(naming.names != picked for naming in opened.namings):
        raise ConfigError(
            f"the model's output_keypoint_indices pick {listed(picked)}, which are not "
            'its keypoints. Remove them from test_cfg: each set then gets its own, by name.'
        )
    return True
