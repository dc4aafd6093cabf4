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
_MOST_ROWS = 20
_MOST_COLUMNS = 8
_MOST_IN_A_CELL = 3


class Column(NamedTuple):
    """One source or set. With no ``class_map``, its numbers are used as they are."""

    name: str
    class_map: ClassMap | None

    def own_names(self) -> dict[int, list[str]]:
        """Return the dataset's names for each model label, and for ``DROPPED``."""
        if self.class_map is None:
            return {}
        names: dict[int, list[str]] = {DROPPED: self.class_map.dropped}
        coarse = self.class_map.coarse
        for name, label in self.class_map.label_of.items():
            if label != DROPPED:
                for member in sorted(coarse.get(label, [label])):
                    names.setdefault(member, []).append(name)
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
        """Return the table for a log. If it is cut, renamed classes are kept."""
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
                _cell(c, by_label.get(label), names[label])
                for c, by_label in zip(shown, cells)
            ]
            table.add_row(str(label), Text(names[label]), *map(Text, row))
        if len(labels) < len(names):
            counts = (
                f'{len(by_label) - 1:,}' if by_label else 'own' for by_label in cells
            )
            table.add_row('', f'of all {len(names):,}', *counts)
        if any(by_label.get(DROPPED) for by_label in cells):
            table.add_row(
                '',
                'dropped',
                *(Text(_first_few(by_label.get(DROPPED, []))) for by_label in cells),
            )
        text = table_as_text(table)
        more = len(columns) - len(shown)
        return f'{text}\nand {more} more sources and sets' if more else text

    def write(self, path: Path) -> None:
        """Write the whole table as CSV: a row for each class and each dropped name."""
        columns = [column for _, of_task in self._tasks.values() for column in of_task]
        with (
            replacing(path) as draft,
            draft.open('w', newline='', encoding='utf-8') as file,
        ):
            writer = csv.writer(file, lineterminator='\n')
            header = ['task', 'label', 'class', *(column.name for column in columns)]
            for row in [header, *self._rows()]:
                writer.writerow(map(as_csv_text, row))

    def _rows(self) -> Iterator[list[str]]:
        total = sum(len(columns) for _, columns in self._tasks.values())
        before = 0
        for task, (classes, columns) in self._tasks.items():
            left, right = [''] * before, [''] * (total - before - len(columns))
            cells = [column.own_names() for column in columns]
            for label, name in enumerate(classes.names):
                row = [
                    ' | '.join(by_label.get(label, ())) if by_label else '(own)'
                    for by_label in cells
                ]
                yield [task, str(label), name, *left, *row, *right]
            dropped = [set(by_label.get(DROPPED, ())) for by_label in cells]
            for name in dict.fromkeys(
                n for by_label in cells for n in by_label.get(DROPPED, ())
            ):
                row = [name if name in names else '' for names in dropped]
                yield [task, '', '(dropped)', *left, *row, *right]
            before += len(columns)


def _most_telling(
    names: Sequence[str], cells: Sequence[Mapping[int, list[str]]]
) -> list[int]:
    """Sort the labels: first any that a dataset renames, then any that main lacks."""

    def rank(label: int) -> tuple[bool, bool]:
        is_renamed = any(
            by_label.get(label, [names[label]]) != [names[label]] for by_label in cells
        )
        return not is_renamed, bool(cells) and label in cells[0]

    return sorted(range(len(names)), key=rank)


def _cell(column: Column, dataset_names: list[str] | None, name: str) -> str:
    if column.class_map is None:
        return 'own'
    if not dataset_names:
        return '-'
    return 'yes' if dataset_names == [name] else _first_few(dataset_names)


def _first_few(names: Sequence[str]) -> str:
    more = len(names) - _MOST_IN_A_CELL
    listed = ', '.join(names[:_MOST_IN_A_CELL])
    return f'{listed} and {more:,} more' if more > 0 else listed
