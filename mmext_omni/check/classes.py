"""Sets the classes against the sources and sets, and points out what looks wrong."""

from __future__ import annotations

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..labels.class_list import ClassList
from ..labels.matching import ClassMap
from ..toolboxes.common.renumbering import DROPPED
from ..utils.errors import list_some, quote_some
from .counts import Counts, count_labels, walks_of
from .datasets import Budget, Part
from .page import Cell, Page, Table

#: How alike two names must be, from 0 to 1, once case and punctuation are gone.
_NEARLY_THE_SAME = 0.88
_LEGEND = (
    'unknown: it may be in the images, without a label. absent: it is taught as not '
    'being there. -: the set does not score it.'
)


class _Column:
    """One source or set, with what it labels."""

    def __init__(self, part: Part, class_map: ClassMap, counts: Counts) -> None:
        self.part, self.counts = part, counts
        self.coarse_names = class_map.coarse_names
        unknown = (leaf.coverage.unknown for leaf in class_map.labelled)
        self.unknown, self.dropped = frozenset().union(*unknown), class_map.dropped
        #: The dataset's own name for each of its labels.
        self.names = {n: name for name, n in class_map.label_of.items() if n != DROPPED}
        #: For each class that it labels, alone or in a coarse label, that label.
        self.label_of = {
            member: label for label, of in class_map.coarse.items() for member in of
        } | {label: label for label in self.names}

    def cell(self, label: int) -> Cell | str:
        if (own := self.label_of.get(label)) is None:
            if self.part.eval_set is not None:
                return Cell('-', 'faint')
            return Cell('unknown' if label in self.unknown else 'absent', 'faint')
        count = self.counts.by_label[own]
        if own in self.coarse_names:
            return Cell(f'in {self.coarse_names[own]}: {count:,}', 'faint')
        if not self.counts.read:
            return 'yes'
        return f'{count:,}' if count else Cell('0', 'odd')

    def may_have(self, label: int) -> bool:
        """Return ``False`` if it surely has nothing of a class."""
        own = self.label_of.get(label)
        return own is not None and bool(
            self.counts.by_label[own] or not self.counts.is_whole
        )


def add_classes(page: Page, parts: Sequence[Part], seconds: float | None) -> None:
    """Add a table for each list of classes, and count for about so many ``seconds``."""
    budget = Budget(seconds, sum(len(walks_of(part)) for part in parts))
    by_list: dict[int, tuple[ClassList, list[_Column]]] = {}
    for part in parts:
        if part.class_map is not None and part.class_map.labelled:
            classes = part.class_map.classes
            column = _Column(part, part.class_map, count_labels(part, budget))
            by_list.setdefault(id(classes), (classes, []))[1].append(column)
    section = page.section('Classes')
    if unnamed := [
        p.title for p in parts if not (p.class_map and p.class_map.labelled)
    ]:
        section.notes.append(
            f'Not counted, since no names map their labels: {", ".join(unnamed)}.'
        )
    for classes, columns in by_list.values():
        tasks = {column.part.task for column in columns}
        is_known = not any(p.task in tasks and p.class_map is None for p in parts)
        title = f'Task {" and ".join(map(repr, sorted(tasks)))}' * (len(by_list) > 1)
        section.tables.append(_table(title, classes.names, columns))
        for column in columns:
            page.warnings += _unused(column)
        if is_known:
            page.warnings += _uncovered(classes.names, columns)
        page.warnings += _near_names(classes.names, columns)
    columns = [column for _, of_list in by_list.values() for column in of_list]
    if sampled := [c.part.title for c in columns if not c.counts.is_whole]:
        page.notes.append(
            f'Classes were not counted in all rows of {list_some(sampled)}. '
            '--full counts all that can be read.'
        )


def _table(title: str, names: Sequence[str], columns: Sequence[_Column]) -> Table:
    def heading(column: _Column) -> str:
        counts = column.counts
        if not counts.read:
            return column.part.heading
        of_all = '' if counts.is_whole else f' of {counts.rows:,}'
        return f'{column.part.heading}\n{counts.unit} in\n{counts.read:,}{of_all} rows'

    rows = [[name, *(one.cell(n) for one in columns)] for n, name in enumerate(names)]
    notes = [_LEGEND]
    for column in columns:
        if dropped := column.dropped:
            notes.append(
                f'Dropped from {column.part.title}: {quote_some(dropped, 50)}.'
            )
    return Table(title, ['class', *map(heading, columns)], rows, notes)


def _unused(column: _Column) -> Iterator[str]:
    counts, title = column.counts, column.part.title
    names = [name for label, name in column.names.items() if not counts.by_label[label]]
    if not (names and counts.read):
        return
    where = (
        'has none'
        if counts.is_whole
        else f'has none in the {counts.read:,} rows that were read'
    )
    advice = 'It cannot be scored there.'
    if column.part.eval_set is None:
        advice = (
            'It is taught as not being there. If nobody labelled it, drop it: '
            f'labels={dict.fromkeys(names[:12])}.'
        )
    yield f'{title} lists {quote_some(names)}, but {where}. {advice}'


def _uncovered(names: Sequence[str], columns: Sequence[_Column]) -> Iterator[str]:
    sources = [column for column in columns if column.part.eval_set is None]
    sets = [column for column in columns if column.part.eval_set is not None]
    for verb, group in dict(trains=sources, scores=sets).items():
        lacking = [
            name
            for label, name in enumerate(names)
            if not any(column.may_have(label) for column in group)
        ]
        if lacking and group:
            yield f'Nothing {verb} {quote_some(lacking)}.'


def _near_names(names: Sequence[str], columns: Sequence[_Column]) -> Iterator[str]:
    """Yield the classes that may be one. Those that a dataset tells apart are not."""
    groups = defaultdict(list)  # by the datasets that have them
    for label, name in enumerate(names):
        holders = frozenset(n for n, one in enumerate(columns) if label in one.names)
        groups[holders].append(name)
    pairs = []
    for (first, ours), (second, theirs) in itertools.combinations(groups.items(), 2):
        if first.isdisjoint(second):
            plain = {_plain(name): name for name in theirs}
            for name in ours:
                close = difflib.get_close_matches(
                    _plain(name), plain, 1, _NEARLY_THE_SAME
                )
                pairs += [
                    f'{name!r} and {plain[other]!r}'
                    for other in close
                    if _numbers(other) == _numbers(name)
                ]
    if pairs:
        more = f', and {len(pairs) - 12:,} more pairs' * (len(pairs) > 12)
        yield (
            f'These classes have nearly the same name: {"; ".join(pairs[:12])}{more}. '
            "If they are one, give a source labels=dict(ITS_NAME='THE_OTHER')."
        )


def _plain(name: str) -> str:
    return re.sub(r'[\W_]+', '', name.casefold()).removesuffix('s')


def _numbers(name: str) -> list[str]:
    return re.findall(r'\d+', name)
