"""Decides how the labels of an opened dataset become those of its task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..toolboxes.common.metainfo import metainfo_of
from ..toolboxes.common.renumbering import DEFAULT_VOID, DROPPED, Renumbering
from ..utils.errors import ConfigError, quote_some
from .class_list import ClassList, check_renames
from .coverage import Coverage, cover
from .entry import DatasetEntry, spell_renames
from .naming import LabelNames
from .opened import Leaf, OpenedDataset

_NAME_THEM = 'Give its dataset metainfo=dict(classes=...)'


class LeafMap(NamedTuple):
    """One dataset under an entry's wrappers, and its new labels."""

    leaf: Leaf
    naming: LabelNames
    renumbering: Renumbering
    #: The mask values that are not labels, and are ignored.
    voids: frozenset[int]
    coverage: Coverage


@dataclass(frozen=True)
class ClassMap:
    """The map from the labels of one source or set to the classes of its task."""

    entry: DatasetEntry
    classes: ClassList
    leaves: Sequence[LeafMap]

    def metainfo_of(self, dataset: object) -> dict[str, Any]:
        """Return the metainfo of ``dataset``, with the model's classes."""
        return self.classes.describe(metainfo_of(dataset) or self.classes.main.metainfo)

    @property
    def labelled(self) -> list[LeafMap]:
        """The leaves that have labels."""
        return [leaf for leaf in self.leaves if leaf.naming.names]

    @property
    def label_of(self) -> dict[str, int]:
        """The model's label, or ``DROPPED``, for each dataset name, in order."""
        return {
            name: label
            for leaf in self.labelled
            for name, label in zip(leaf.naming.names or (), leaf.renumbering.table)
        }

    @property
    def dropped(self) -> list[str]:
        """The names in the dataset's files that are not trained on or scored."""
        names = [name for name, label in self.label_of.items() if label == DROPPED]
        names += [name for leaf in self.leaves for name in leaf.naming.left_out]
        unused = {name for leaf in self.leaves for name in leaf.naming.placeholders}
        return [name for name in dict.fromkeys(names) if name not in unused]

    @property
    def coarse(self) -> dict[int, frozenset[int]]:
        """For each number that stands for several classes, those classes."""
        by_leaf = [dict(leaf.coverage.coarse) for leaf in self.labelled]
        if any(coarse != by_leaf[0] for coarse in by_leaf):
            raise ConfigError(
                'the datasets that it joins label different classes, so that a '
                'background or a coarse label means something else in each. List each '
                "by itself, or give it absent='all'."
            )
        return by_leaf[0] if by_leaf else {}

    @property
    def has_coarse_renames(self) -> bool:
        """Whether the entry's ``labels`` give any name several classes."""
        return any(isinstance(new, tuple) for new in self.entry.renames.values())

    @property
    def coarse_names(self) -> dict[int, str]:
        """The dataset's own name for each number that stands for several classes."""
        coarse, pairs = self.coarse, reversed(self.label_of.items())
        return {label: name for name, label in pairs if label in coarse}

    @property
    def keeps_numbers(self) -> bool:
        """Whether every label keeps its number."""
        return all(leaf.renumbering.keeps_numbers for leaf in self.labelled)

    @property
    def is_as_stock(self) -> bool:
        """Whether a stock loop would give the same labels, under the same names."""
        namings = [leaf.naming for leaf in self.labelled]
        lists = {names for n in namings for names in (n.names, n.listed) if names}
        is_respelt = any(n.is_respelt for n in namings)
        is_alike = lists <= {self.classes.names} and not is_respelt
        is_plain = not self.converts_void and not self.coarse
        return is_alike and self.keeps_numbers and is_plain

    @property
    def converts_void(self) -> bool:
        """Whether the masks, the model and the metrics may disagree on what is void."""
        masks = [leaf for leaf in self.labelled if leaf.naming.target == 'pixels']
        return any({*leaf.voids, self.classes.void} != {DEFAULT_VOID} for leaf in masks)


def match(opened: OpenedDataset, classes: ClassList | None) -> ClassMap | None:
    """Map a dataset to ``classes``; ``None`` if its numbers are used as they are."""
    entry = opened.entry
    if entry.keeps_numbers:
        return None
    if classes is None:
        if entry.labels is not None:
            raise ConfigError(
                f'labels={entry.labels!r} needs class names, but nothing names those '
                "of its task. Give the task's main source metainfo=dict(classes=...)."
            )
        return None
    namings = [_naming_of(leaf, entry, classes) for leaf in opened.leaves]
    if None in namings:
        return None
    named = [naming for naming in namings if naming is not None]
    check_renames(entry.renames, named)
    if entry.is_main and entry.is_set:
        _check_hides_no_class(named, entry, classes)
    maps = [_map_leaf(*pair, entry, classes) for pair in zip(opened.leaves, named)]
    return ClassMap(entry, classes, maps)


def _check_hides_no_class(
    named: list[LabelNames], entry: DatasetEntry, classes: ClassList
) -> None:
    """Refuse a main set whose ``classes`` leave out a class of the model.

    Such a list was written for main's classes, before the model had more.
    """
    left_out = {name for n in named for name in n.left_out} - entry.renames.keys()
    if hidden := [name for name in classes.names if name in left_out]:
        line = spell_renames({**entry.renames, **dict.fromkeys(hidden)})
        raise ConfigError(
            f"its files label the model's {quote_some(hidden)}, which the classes of "
            'its dataset leave out, so they would not be scored. Add them to its '
            f'metainfo=dict(classes=...), or say labels={line}.'
        )


def _naming_of(
    leaf: Leaf, entry: DatasetEntry, classes: ClassList
) -> LabelNames | None:
    """Return a leaf's names. Without any, refuse it unless its numbers are safe."""
    if leaf.naming.names is not None:
        return leaf.naming
    is_like_main = classes.knows_main or not classes.is_chosen
    if entry.is_main and entry.is_set and is_like_main:  # another split of main's data
        return replace(classes.main, left_out=(), target=leaf.naming.target)
    if leaf.naming.target or classes.is_chosen or entry.labels is not None:
        raise ConfigError(
            f"its labels have no names, so they cannot be matched with the model's "
            f"{quote_some(classes.names)}. {_NAME_THEM}, or say labels='own' if it is "
            'numbered as the model is, or has no labels.'
        )
    return None


def _map_leaf(
    leaf: Leaf, naming: LabelNames, entry: DatasetEntry, classes: ClassList
) -> LeafMap:
    renumbering, coverage = cover(naming, entry, classes)
    # A detector can learn from images that hold none of its classes.
    is_background = naming.target == 'boxes' and not entry.is_set
    if set(renumbering.table) == {DROPPED} and not is_background:
        raise ConfigError(f'labels drops every {classes.kind.noun}. Keep at least one.')
    if naming.target == 'boxes' and not classes.stuff:  # its masks have other classes
        renumbering = replace(renumbering, void=None)
    elif entry.is_set and classes.void in range(len(classes.names)):
        renumbering = replace(renumbering, void=DEFAULT_VOID)  # or it would be scored
    dataset_void = getattr(leaf.dataset, 'ignore_index', DEFAULT_VOID)
    voids = {DEFAULT_VOID, dataset_void, classes.void, *classes.voids, *entry.voids}
    nameless = frozenset(voids) - frozenset(range(len(naming.names or ())))
    return LeafMap(leaf, naming, renumbering, nameless, coverage)
