"""The one place where a task gets its list of classes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from ..toolboxes.common.metainfo import clean_name
from ..utils.errors import ConfigError, error_context
from ..utils.settings import Settings
from .choosing import UNION, SourceNames, choose_classes, read_choices
from .class_list import ClassList
from .model import check_heads
from .naming import LabelNames
from .opened import OpenedDataset
from .stored import IN_TRUE_ORDER, stored_metainfo
from .training import DatasetOpener, TrainingSetup


def source_names_of(opened: Sequence[OpenedDataset]) -> list[SourceNames]:
    """List the names of each leaf of the ``opened`` datasets that has any."""
    return [
        SourceNames(
            naming,
            dataset.entry.renames,
            dataset.entry.keeps_numbers,
            dataset.entry.background_among(naming),
            dataset.entry.absent_names,
        )
        for dataset in opened
        for naming in dataset.namings
        if naming.names
    ]


class TaskLists:
    """Makes each task's list once, and refuses a model that does not fit it.

    A list comes from the training sources. Where those cannot be read, as on a machine
    that only tests, it comes from the checkpoint, or else from the task's first set.
    """

    def __init__(self, training: TrainingSetup, opener: DatasetOpener) -> None:
        self._training, self._opener = training, opener
        with error_context('train_cfg'):
            self._choices = read_choices(training.classes, training.groups)
        #: The class lists, by the task that owns each. ``None`` if nothing names its
        #: classes.
        self._lists: dict[str, ClassList | None] = {}
        self._numbers_only: set[str] = set()

    def is_settled(self, task: str) -> bool:
        """Return whether a task has its list, or is known to have none."""
        return self._training.owner(task) in self._lists

    def get(self, task: str) -> ClassList | None:
        """Return a task's list, if it is settled and there is one."""
        return self._lists.get(self._training.owner(task))

    def is_chosen(self, task: str) -> bool:
        """Return whether ``train_cfg.classes`` chooses the classes of ``task``."""
        return self._choices[self._training.owner(task)] is not None

    def has_only_numbers(self, task: str) -> bool:
        """Return whether a task's main source has labels, and no names for them."""
        return self._training.owner(task) in self._numbers_only

    def settle_from_sources(self, task: str, may_load: bool) -> None:
        """Make a task's list from its sources, if their names can be read."""
        owner, sources = self._training.owner(task), self._training.sources_of(task)
        if owner in self._lists or not sources:
            return
        main, choice = sources[0], self._choices[owner]
        named = [main, *(entry for entry in sources[1:] if not entry.keeps_numbers)]
        needed = named if choice == UNION else [main]
        if not all(self._opener.open_source(entry, may_load) for entry in needed):
            return
        by_name = self._opener.sources
        opened = [by_name[entry.name] for entry in named if entry.name in by_name]
        if source_names_of(opened[:1]):
            self._choose(owner, source_names_of(opened), knows_main=True)
            return

        nameless = [naming for naming in opened[0].namings if naming.names is None]
        lacks_names = bool(nameless) and not main.keeps_numbers
        if choice is None:
            self._lists[owner] = None
            if lacks_names and any(naming.target for naming in nameless):
                self._numbers_only.add(owner)
        elif choice == UNION or lacks_names:
            raise ConfigError(
                f'train_cfg has classes, but the labels of {main.title} have no names. '
                'Give its dataset metainfo=dict(classes=...).'
            )
        else:
            stated = SourceNames(LabelNames.of(dict(classes=choice)), {})
            self._choose(owner, [stated, *source_names_of(opened)], knows_main=False)

    def settle_without_sources(
        self, task: str, meta: Settings, stand_in: SourceNames | None
    ) -> None:
        """Make a task's list from a checkpoint's ``meta``, or else from a set."""
        owner = self._training.owner(task)
        key = None if owner == self._training.main_task else owner
        metainfo = stored_metainfo(meta, key, stand_in.naming if stand_in else None)
        known = SourceNames(LabelNames.of(metainfo), {}) if metainfo else None
        if known and stand_in and not meta.get(IN_TRUE_ORDER):
            # A model zoo's words for ImageNet's classes say nothing of its folders.
            is_related = set(known.naming.listed) & set(stand_in.naming.names or ())
            known = known if is_related else None
        if known is None and self._choices[owner] == UNION:
            reasons = '; '.join(f'{k}: {v}' for k, v in self._opener.unread.items())
            raise ConfigError(
                "classes='union' needs the names of the training sources, or a "
                f'checkpoint that has them, and neither can be read ({reasons}). List '
                'the classes in train_cfg, as classes=[...].'
            )
        known = known or stand_in
        if known:
            self._choose(owner, [known], knows_main=False)

    def _choose(
        self, owner: str, contributions: Sequence[SourceNames], knows_main: bool
    ) -> None:
        training, sources = self._training, self._training.sources_of(owner)
        models = [training.models[task] for task in training.groups[owner]]
        has_tasks = len(training.models) > 1
        with error_context(f'task {owner!r}') if has_tasks else nullcontext():
            classes = replace(
                choose_classes(self._choices[owner], contributions, models[0].void),
                voids=sources[0].voids if sources else (),
                knows_main=knows_main,
                backgrounds=frozenset(
                    clean_name(e.background) for e in sources if e.background
                ),
            )
            classes = replace(
                classes, never_labelled=self._never_labelled(owner, classes)
            )
            if training.is_omni:
                check_heads(models, classes, any(e.keeps_numbers for e in sources))
        self._lists[owner] = classes if models[0].has_classes else None

    def _never_labelled(self, owner: str, classes: ClassList) -> frozenset[str]:
        """Return the classes that surely none of a task's sources labels."""
        entries, by_name = self._training.sources_of(owner), self._opener.sources
        if not entries or any(
            e.keeps_numbers or e.name not in by_name for e in entries
        ):
            return frozenset()
        sources = source_names_of([by_name[entry.name] for entry in entries])
        return frozenset(classes.names).difference(*(s.labelled for s in sources))
