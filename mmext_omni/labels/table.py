"""The table of each class against each source and set."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from ..toolboxes.common.renumbering import DROPPED
from ..utils.files import replacing
from ..utils.tables import as_csv_text, table_as_text
from .class_list import ClassList
from .matching import ClassMap

CLASSES_FILE = 'classes.csv'
_MOST_ROWS, _MOST_COLUMNS, _MOST_IN_A_CELL = 20, 8, 3


class Column(NamedTuple):
    """One source or set. With no ``class_map``, its numbers are used as they are."""

    name: str
    class_map: ClassMap | None

    def own_names(self) -> dict[int, list[str]]:
        """Return what its files call each label of the model, and ``DROPPED``."""
        if self.class_map is None:
            return {}
        names: dict[int, list[str]] = {DROPPED: self.class_map.dropped}
        for name, label in self.class_map.label_of.items():
            if label != DROPPED:
                names.setdefault(label, []).append(name)
        return names


class ClassTable:
    """The classes of each task, and what each of its datasets calls them.

    Args:
        tasks: The classes and the columns, by the name of the task.
    """

    def __init__(self, tasks: Mapping[str, tuple[ClassList, Sequence[Column]]]) -> None:
        self._tasks = tasks

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def as_text(self) -> str:
        """Return it for a log. Of many classes it shows the renamed ones first."""
        return '\n\n'.join(self._task_as_text(task) for task in self._tasks)

    def _task_as_text(self, task: str) -> str:
        classes, columns = self._tasks[task]
        shown, names = columns[:_MOST_COLUMNS], classes.names
        cells = [column.own_names() for column in shown]
        labels = sorted(_most_telling(names, cells)[:_MOST_ROWS])
        title = classes.kind.noun + (f' of {task}' if len(self._tasks) > 1 else '')
        table = Table(box=None, pad_edge=False)
        for heading in ('', title, *(column.name for column in shown)):
            table.add_column(Text(heading))
        for label in labels:
            row = [
                _cell(c, own.get(label), names[label]) for c, own in zip(shown, cells)
            ]
            table.add_row(str(label), Text(names[label]), *map(Text, row))
        if len(labels) < len(names):
            counts = (f'{len(own) - 1:,}' if own else 'own' for own in cells)
            table.add_row('', f'of all {len(names):,}', *counts)
        if any(own.get(DROPPED) for own in cells):
            table.add_row(
                '', 'dropped', *(Text(_few(own.get(DROPPED, []))) for own in cells)
            )
        more = len(columns) - len(shown)
        return table_as_text(table) + (
            f'\nand {more} more sources and sets' if more else ''
        )

    def write(self, path: Path) -> None:
        """Write all of it as CSV: a row for each class, and for each dropped name."""
        columns = [column for _, own in self._tasks.values() for column in own]
        with (
            replacing(path) as draft,
            draft.open('w', newline='', encoding='utf-8') as file,
        ):
            writer = csv.writer(file, lineterminator='\n')
            for row in [
                ['task', 'label', 'class', *(c.name for c in columns)],
                *self._rows(),
            ]:
                writer.writerow(map(as_csv_text, row))

    def _rows(self) -> Iterator[list[str]]:
        total, before = sum(len(own) for _, own in self._tasks.values()), 0
        for task, (classes, columns) in self._tasks.items():
            left, right = [''] * before, [''] * (total - before - len(columns))
            cells = [column.own_names() for column in columns]
            for label, name in enumerate(classes.names):
                row = [
                    ' | '.join(own.get(label, ())) if own else '(own)' for own in cells
                ]
                yield [task, str(label), name, *left, *row, *right]
            dropped = [set(own.get(DROPPED, ())) for own in cells]
            for name in dict.fromkeys(n for own in cells for n in own.get(DROPPED, ())):
                row = [name if name in own else '' for own in dropped]
                yield [task, '', '(dropped)', *left, *row, *right]
            before += len(columns)


def _most_telling(
    names: Sequence[str], cells: Sequence[Mapping[int, list[str]]]
) -> list[int]:
    """Sort labels: those that some dataset renames, then those that main lacks."""

    def rank(label: int) -> tuple[bool, bool]:
        is_renamed = any(
            own.get(label, [names[label]]) != [names[label]] for own in cells
        )
        return not is_renamed, bool(cells) and label in cells[0]

    return sorted(range(len(names)), key=rank)


def _cell(column: Column, own: list[str] | None, name: str) -> str:
    if column.class_map is None:
        return 'own'
    return '-' if not own else 'yes' if own == [name] else _few(own)


def _few(names: Sequence[str]) -> str:
    more = len(names) - _MOST_IN_A_CELL
    return ', '.join(names[:_MOST_IN_A_CELL]) + (
        f' and {more:,} more' if more > 0 else ''
    )
