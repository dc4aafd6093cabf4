"""Which of the model's classes a dataset labels, and which it says nothing about.

A coarse label, such as a vehicle that is a car or a truck, takes the number of one of
its classes. Pipelines, assigners and one-hot encodings thus see only numbers that the
model has, and ``Coverage`` tells the loss and the metrics what the number stands for.
The background of a mask is a coarse label for all that its dataset does not label.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ..toolboxes.common.renumbering import DROPPED, Renumbering
from ..utils.errors import ConfigError, check_keys, error_context, quote_some
from .class_list import ClassList
from .entry import ALL, DatasetEntry
from .naming import LabelNames

Labels = frozenset[int]


@dataclass(frozen=True)
class Coverage:
    """What a dataset's labels tell of the model's classes.

    Args:
        unknown: The classes that may be in its images without a label.
        coarse: For each number that stands for several classes, those classes.
    """

    unknown: Labels = frozenset()
    coarse: Mapping[int, Labels] = field(default_factory=dict)


def cover(
    naming: LabelNames, entry: DatasetEntry, classes: ClassList
) -> tuple[Renumbering, Coverage]:
    """Map a dataset's labels to ``classes``, and say what they cover."""
    names = naming.names or ()
    background = entry.background_among(
        naming, classes.backgrounds if entry.is_set else ()
    )
    # The model need not have a class for a background.
    lenient = replace(naming, placeholders=naming.placeholders | {*background})
    renumbering = classes.renumbering(lenient, entry.renames)
    table = dict(enumerate(renumbering.table))
    label_of = {name: label for label, name in enumerate(classes.names)}

    meanings: dict[int, Labels] = {}  # by the dataset's own label
    for own, name in enumerate(names):
        if isinstance(members := entry.renames.get(name), tuple):
            meanings[own] = _labels_of(f'labels of {name!r}', members, label_of)
    if meanings:
        _check_can_be_coarse(naming, entry)
    labelled = frozenset(table.values()).union(*meanings.values()) - {DROPPED}
    lacking = frozenset(range(len(classes.names))) - labelled
    unknown = lacking - _absent(entry, classes, lacking, label_of)

    if entry.is_set and naming.target == 'pixels' and not background:
        background = _background_of_one_class(names, table, meanings)
    for own, name in enumerate(names):
        if name not in background or table[own] == classes.void:
            continue
        if unknown:
            meant = meanings.get(own) or frozenset({table[own]} - {DROPPED})
            meanings[own] = meant | unknown
        elif table[own] == DROPPED and own not in meanings:
            classes.renumbering(
                naming, entry.renames
            )  # refuses it, unless it is dropped

    for own in meanings:
        table[own] = DROPPED
    stand_ins = _choose_stand_ins(meanings, {*table.values(), classes.void}, names)
    table.update({own: stand_ins[meant] for own, meant in meanings.items()})
    coarse = {label: meant for meant, label in stand_ins.items() if len(meant) > 1}
    renumbering = replace(renumbering, table=tuple(table.values()))
    return renumbering, Coverage(unknown, coarse)


def _labels_of(key: str, names: Iterable[str], label_of: Mapping[str, int]) -> Labels:
    with error_context(key):
        check_keys('class', names, label_of)
    return frozenset(label_of[name] for name in names)


def _check_can_be_coarse(naming: LabelNames, entry: DatasetEntry) -> None:
    if naming.target == 'keypoints':
        raise ConfigError(
            'labels gives a keypoint several names. Give it one, or None.'
        )
    if naming.target == 'boxes' and entry.is_set:
        raise ConfigError(
            'a detection set cannot have a coarse label, since an object that is found '
            'under two of its classes would count as a false positive. In labels, give '
            'it one name, or None.'
        )


def _absent(
    entry: DatasetEntry,
    classes: ClassList,
    lacking: Labels,
    label_of: Mapping[str, int],
) -> Labels:
    if entry.absent_names == ALL:
        return lacking
    stated = _labels_of('absent', entry.absent_names, label_of)
    if present := [classes.names[label] for label in sorted(stated - lacking)]:
        raise ConfigError(
            f'absent names {quote_some(present)}, which it labels. Remove that from '
            'absent, or drop it in labels too.'
        )
    # If nothing taught a class at all, the model might predict it anywhere.
    never_labelled = {label_of[name] for name in classes.never_labelled}
    return stated if entry.is_set else stated | (lacking & never_labelled)


def _background_of_one_class(
    names: tuple[str, ...], table: Mapping[int, int], meanings: Mapping[int, Labels]
) -> tuple[str, ...]:
    """Return the classes that a set drops, if it would otherwise score only one.

    With all else void, a model that predicted that class everywhere would score 100.
    """
    kept = {meanings.get(own, label) for own, label in table.items()} - {DROPPED}
    if len(kept) != 1:
        return ()
    dropped = [
        n for own, n in enumerate(names) if meanings.get(own, table[own]) == DROPPED
    ]
    if not dropped:
        raise ConfigError(
            f'its masks have only the class {names[0]!r}, and void, so a model that '
            'predicts it everywhere would score 100. Give the other pixels a number, '
            f"and name it, as in metainfo=dict(classes=('background', {names[0]!r}))."
        )
    return tuple(dropped)


def _choose_stand_ins(
    meanings: Mapping[int, Labels], taken: set[int], names: tuple[str, ...]
) -> dict[Labels, int]:
    """Give each set of classes the number of one of them that no other label has."""
    stand_ins: dict[Labels, int] = {}
    for own, meant in sorted(meanings.items(), key=lambda pair: len(pair[1])):
        if meant in stand_ins:
            continue
        free = meant - taken - set(stand_ins.values())
        if not free:
            raise ConfigError(
                f'{names[own]!r} stands only for classes that it also labels by other '
                'names. In labels, give it one name, or None.'
            )
        stand_ins[meant] = own if own in free else min(free)
    return stand_ins
