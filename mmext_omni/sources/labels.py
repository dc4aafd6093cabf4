"""``labels``: makes a source's classes agree with main's."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.structures import BaseDataElement
from mmengine.utils import apply_to

from ..errors import ConfigError, blame, check_choice, check_keys, log
from ..settings import arguments
from ..toolboxes.common import classes as known
from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.samples import DROPPED, Renumbering

_CHOICES = (
    "Set labels='by_name' to match them by name, labels=dict(old='new', unwanted=None) "
    "to also rename or drop some, or labels='own' if the difference is meant."
)
_MOST_LISTED = 20


@dataclass(frozen=True)
class LabelMap:
    """Renumbers the labels in data samples.

    Args:
        to_main: From the source's labels to main's.
        names: The source's own classes.
    """

    to_main: Renumbering
    names: tuple[str, ...]

    def __call__(self, sample: object, required: bool = True) -> Any:
        """A copy of a sample, or of a batch, with main's labels."""
        return renumber(sample, self.to_main, 'gt_' if required else None)

    def back(self, leaf: object) -> Renumbering:
        """From main's labels to those in which a set of this dataset is scored."""
        keeps_all = known.scores_only_present_classes(leaf)
        pairs = zip(self.names, self.to_main.table)
        scored = [(name, new) for name, new in pairs if keeps_all or new != DROPPED]
        names, table = tuple(n for n, _ in scored), [DROPPED] * len(self.to_main.names)
        for own, (name, label) in enumerate(scored):
            if label != DROPPED and table[label] != DROPPED:
                raise ConfigError(
                    f'labels gives {names[table[label]]!r} and {name!r} one class of '
                    'main, so no prediction could tell them apart. Merge them in the '
                    "set's annotations, or drop one, under a name of its own."
                )
            if label != DROPPED:
                table[label] = own
        ignored = None if self.to_main.ignored is None else known.ignore_index(leaf)
        return Renumbering(tuple(table), names, ignored)


def renumber(data: object, renumbering: Renumbering, required: str | None) -> Any:
    """A copy of ``data``, in which some field must begin with ``required``."""
    changed: list[str] = []

    def change(sample: BaseDataElement) -> BaseDataElement:
        changed.extend(fields := renumbering.changes(sample))
        copy = sample.new()
        copy.set_metainfo(renumbering.metainfo_changes(sample))
        copy.set_data(fields)
        return copy

    data = apply_to(data, lambda item: isinstance(item, BaseDataElement), change)
    if required and not any(field.startswith(required) for field in changed):
        fields = ', '.join(required + x for x in ('label', 'instances', 'sem_seg'))
        raise ConfigError(
            f'labels found no data sample with one of {fields}. Map them in the '
            "pipeline, and set labels='own'."
        )
    return data


def read_renames(labels: object) -> dict[str, str | None] | None:
    """What ``labels`` renames or drops; ``None`` if it maps nothing."""
    if not isinstance(labels, Mapping):
        check_choice('labels, unless a dict,', labels, ('by_name', 'own', None))
        return {} if labels == 'by_name' else None
    for old, new in (renames := arguments(labels)).items():
        if not isinstance(new, (str, type(None))):
            raise ConfigError(f'labels has {new!r} for {old!r}. Give a name, or None.')
    return renames


class MainClasses:
    """The classes that a task is trained in: those of its main source's dataset.

    Args:
        dataset: That dataset.
        title: How messages speak of that source.
    """

    def __init__(self, dataset: object, title: str = 'main') -> None:
        self._dataset, self._leaf, self._title = dataset, leaves(dataset)[0], title
        self.names = known.class_names(self._leaf)

    def match(self, subject: str, dataset: object, labels: object) -> LabelMap | None:
        """The map that ``labels`` asks for. Unasked, a difference gets a warning."""
        if labels == 'own':
            return None
        lists = [known.class_names(leaf) for leaf in leaves(dataset)]
        if (renames := read_renames(labels)) is None:
            self._warn_of_difference(subject, dataset, lists)
            return None
        if self.names is None or (names := lists[0]) is None:
            raise ConfigError(
                f'labels={labels!r} needs class names, but the dataset of '
                f'{"this one" if self.names else self._title} has none. Give it '
                'metainfo=dict(classes=...). For keypoints, use a KeypointConverter.'
            )
        if any(other != names for other in lists):
            raise ConfigError(
                'the datasets inside it number their classes differently, so labels '
                'cannot serve them all. Make each a source of its own.'
            )
        with blame('labels'):
            check_keys('class', renames, names)
        table = self._table(self.names, [renames.get(name, name) for name in names])
        if table == tuple(range(len(self.names))):
            return None
        pixels = known.labels_pixels(leaves(dataset)[0])
        ignored = known.ignore_index(self._leaf) if pixels else None
        return LabelMap(Renumbering(table, tuple(self.names), ignored), tuple(names))

    def _table(
        self, main: Sequence[str | None], targets: Sequence[str | None]
    ) -> tuple[int, ...]:
        numbers = {name: label for label, name in enumerate(main)} | {None: DROPPED}
        if missing := [name for name in dict.fromkeys(targets) if name not in numbers]:
            raise ConfigError(
                f'{self._title} has no class {_listed(missing)}. Rename or drop each, '
                f'as in labels={{{missing[0]!r}: None}}. It has {_listed(main)}.'
            )
        if set(targets) == {None}:
            raise ConfigError('labels drops every class. Keep at least one.')
        if targets == main:  # ImageNet has two classes of one name
            return tuple(range(len(main)))
        if twice := [name for name in targets if main.count(name) > 1]:
            raise ConfigError(
                f'{self._title} has several classes named {twice[0]!r}, so labels '
                'cannot go by name. Give them distinct names in its metainfo.'
            )
        return tuple(numbers[name] for name in targets)

    def _warn_of_difference(
        self, subject: str, dataset: object, lists: Sequence[list[str] | None]
    ) -> None:
        pairs = [('class', names, self.names, _CHOICES) for names in lists]
        points = map(known.keypoint_names, (dataset, self._dataset))
        advice = "Match them with a KeypointConverter, and then set labels='own'."
        for kind, own, main, choices in [*pairs, ('keypoint', *points, advice)]:
            if own is not None and main is not None and own != main:
                rows = enumerate(itertools.zip_longest(own, main))
                label, names = next((n, pair) for n, pair in rows if pair[0] != pair[1])
                here, there = ('missing' if x is None else repr(x) for x in names)
                difference = f'{kind} {label} is {here}; in {self._title}, {there}'
                log(f'In {subject}, {difference}. {choices}')
                return


def _listed(names: Sequence[str | None]) -> str:
    more = f' and {len(names) - _MOST_LISTED} more' * (len(names) > _MOST_LISTED)
    return ', '.join(map(repr, names[:_MOST_LISTED])) + more
