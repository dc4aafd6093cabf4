"""Which of the model's classes a dataset labels, and which it says nothing about.

A coarse label, such as a vehicle that is a car or a truck, takes the number of one of
its classes. Pipelines, assigners and one-hot encodings thus see only numbers that the
model has, and ``Coverage`` tells the loss and the metrics what the number stands for.
The background of a mask is a coarse label for all that its dataset does not label.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..toolboxes.common.renumbering import DROPPED, Renumbering
from ..utils.errors import ConfigError, check_keys, error_context, quote_some
from .class_list import ClassList
from .entry import ALL, DatasetEntry, is_usual_background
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
    background = entry.background_among(naming)
    # The model need not have a class for a background.
    lenient = replace(naming, placeholders=naming.placeholders | {*background})
    renumbering = classes.renumbering(lenient, entry.renames)
    table = dict(enumerate(renumbering.table))
    meanings = _coarse_labels(naming, entry, classes)

    labelled = frozenset(table.values()).union(*meanings.values())
    lacking = frozenset(range(len(classes.names))) - labelled
    unstated = lacking - _absent(entry, classes, lacking)
    # If nothing taught a class at all, the model might predict it anywhere.
    unknown = unstated - _labels_of('classes', classes.never_labelled, classes)
    if unknown and naming.target == 'pixels' and entry.background is None:
        _check_has_no_others_background(names, entry, classes)

    is_scored = entry.is_set and naming.target == 'pixels'
    for own, name in enumerate(names):
        if name not in background or table[own] == classes.void:
            continue
        meant = meanings.get(own) or frozenset({table[own]} - {DROPPED})
        # A set's score must not depend on whether the training data can be read.
        rest = unstated if is_scored else unknown
        if is_scored and not (meant or rest):
            rest = _backgrounds_among(lacking, classes) or lacking
        if rest:
            meanings[own] = meant | rest
        elif not meant:  # then the model needs a class of that name
            classes.renumbering(naming, entry.renames)
    if is_scored:
        meanings.update(_rest_of_one_class(table, meanings, lacking))

    numbers, coarse = _number_coarse_labels(table, meanings, classes.void, names)
    if is_scored and len(set(numbers) - {DROPPED}) == 1:
        raise ConfigError(
            'it would be scored in only one class, so a model that predicts that '
            "everywhere would get 100. It needs one of the model's classes, and other "
            "pixels that metainfo=dict(classes=...) names, as 'background' if need be."
        )
    return replace(renumbering, table=numbers), Coverage(unknown, coarse)


def _coarse_labels(
    naming: LabelNames, entry: DatasetEntry, classes: ClassList
) -> dict[int, Labels]:
    """Return the classes that ``labels`` lists for some of the dataset's own labels."""
    meanings = {
        own: _labels_of(f'labels of {name!r}', members, classes)
        for own, name in enumerate(naming.names or ())
        if isinstance(members := entry.renames.get(name), tuple)
    }
    if meanings:
        _check_can_be_coarse(naming, entry)
    return meanings


def _labels_of(key: str, names: Iterable[str], classes: ClassList) -> Labels:
    label_of = classes.label_of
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


def _absent(entry: DatasetEntry, classes: ClassList, lacking: Labels) -> Labels:
    if entry.absent_names == ALL:
        return lacking
    stated = _labels_of('absent', entry.absent_names, classes)
    if present := [classes.names[label] for label in sorted(stated - lacking)]:
        raise ConfigError(
            f'absent names {quote_some(present)}, which it labels. Remove that from '
            'absent, or drop it in labels too.'
        )
    return stated


def _check_has_no_others_background(
    names: Sequence[str], entry: DatasetEntry, classes: ClassList
) -> None:
    for name in classes.backgrounds.intersection(names):
        if entry.renames.get(name, name) and not is_usual_background(name):
            raise ConfigError(
                f'its class {name!r} is the background of a source. If it is its own '
                f'too, give it background={name!r}, and otherwise background=False.'
            )


def _backgrounds_among(labels: Labels, classes: ClassList) -> Labels:
    return frozenset(
        label
        for label in labels
        if is_usual_background(name := classes.names[label])
        or name in classes.backgrounds
    )


def _rest_of_one_class(
    table: Mapping[int, int], meanings: Mapping[int, Labels], lacking: Labels
) -> dict[int, Labels]:
    """Make a background of what a set drops, if it would score only one class.

    With all else void, a model that predicted that class everywhere would score 100.
    """
    meant = {own: meanings.get(own, label) for own, label in table.items()}
    if len(set(meant.values()) - {DROPPED}) != 1:
        return {}
    return {
        own: lacking for own, label in meant.items() if label == DROPPED and lacking
    }


def _number_coarse_labels(
    table: Mapping[int, int],
    meanings: Mapping[int, Labels],
    void: int,
    names: Sequence[str],
) -> tuple[tuple[int, ...], dict[int, Labels]]:
    """Give each set of classes the number of one of them that no other label has.

    Returns:
        The number of each of the dataset's labels, and ``Coverage.coarse``.
    """
    taken = {void, *(label for own, label in table.items() if own not in meanings)}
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
    numbers = {**table, **{own: stand_ins[meant] for own, meant in meanings.items()}}
    coarse = {label: meant for meant, label in stand_ins.items() if len(meant) > 1}
    return tuple(numbers.values()), coarse
