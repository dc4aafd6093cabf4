"""Reads validation results from a CSV, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from typing import Any

from ..utils.errors import ConfigError

_DELIMITERS = '\t;|, '
_COUNTERS = ('epoch', 'iter', 'iteration', 'step')
_NOT_VALUES = (*_COUNTERS, '', 'wall time')
_VAGUE = {'value', 'values', 'metric', 'result', 'val', 'validation'}
_TOTAL = re.compile(r'(?i)(grand )?(total|sum|mean|average|avg)\W*')
_THOUSANDS = r'[-+]?[1-9]\d{0,2}(%s\d{3})+'

#: A line of text, and a row of cells, each after its line number in the file.
Line = tuple[int, str]
Row = tuple[int, list[str]]


def read_table(text: str, monitors: Sequence[str]) -> list[Any]:
    """Return a dict of the ``monitors`` for each row of a CSV.

    If no column has the monitor's name but only one can hold it, return its numbers.
    """
    lines = [
        (number, line.strip(' '))
        for number, line in enumerate(text.replace('\x1a', '').splitlines(), 1)
        if line.strip(f'{_DELIMITERS}"') and not re.match(r'\s*"?(#|sep=)', line)
    ]
    header, rows = _find_table(lines, {*_names(monitors), *_COUNTERS})
    report_columns = {'epoch', 'iter', *(f'score/{name}' for name in _names(monitors))}
    if monitors and report_columns <= set(header):
        return _read_report(header, rows, monitors)
    if monitors and set(_names(monitors)) <= set(header):
        places = [header.index(name) for name in _names(monitors)]
        rows = _sorted_rows(header, rows, places)
        columns = [_column(rows, place) for place in places]
        return [dict(zip(monitors, row)) for row in zip(*columns) if None not in row]
    places = [n for n, name in enumerate(header) if name not in _NOT_VALUES]
    if (
        len(places) != 1
        or len(monitors) > 1
        or not _may_hold_monitors(header[places[0]], monitors)
    ):
        raise ConfigError(
            f'its columns are {header}, but the run monitors {monitors}. Name a column '
            'after each of those.'
        )
    values = _column(_sorted_rows(header, rows, places), places[0])
    return [value for value in values if value is not None]


def _may_hold_monitors(column: str, monitors: Sequence[str]) -> bool:
    """Return whether a column's name is vague, or has the words of each monitor."""
    words = set(re.findall(r'[^\W_]+', column))
    monitor_words = (
        re.findall(r'[^\W_]+', name.rpartition('/')[2]) for name in _names(monitors)
    )
    return words <= _VAGUE or all(map(words.issuperset, monitor_words))


def _sorted_rows(header: list[str], rows: list[Row], places: list[int]) -> list[Row]:
    """Return the rows that have values, sorted by step. Each must be one validation."""
    rows = [row for row in rows if all(''.join(row[1][n : n + 1]) for n in places)]
    counters = (
        _column(rows, n, True) for n, key in enumerate(header) if key in _COUNTERS
    )
    counted = [column for column in counters if set(column) - {None}]
    steps = list(zip(*counted)) or [(number,) for number, _ in rows]
    lines: dict[Any, int] = {}
    for step, (number, cells) in zip(steps, rows):
        if None in step or any(map(_TOTAL.fullmatch, cells)):
            raise ConfigError(
                f'line {number} has no step, or is a total. Give it one, or remove it.'
            )
        first = lines.setdefault(step, number)
        if first != number:
            raise ConfigError(
                f'lines {first} and {number} are of the same step. Remove one.'
            )
    return [row for _, row in sorted(zip(steps, rows))]


def _read_report(header: list[str], rows: list[Row], monitors: Sequence[str]) -> Any:
    """Return the export of ``omni-report`` as the records of a history."""
    keys = 'epoch', 'iter', *(f'score/{name}' for name in _names(monitors))
    columns = [_column(rows, header.index(key)) for key in keys]
    return [
        dict(
            epoch=int(epoch or 0),
            iter=int(step or 0),
            metrics=dict(zip(monitors, scores)),
        )
        for epoch, step, *scores in zip(*columns)
        if None not in scores
    ]


def _find_table(lines: list[Line], wanted: set[str]) -> tuple[list[str], list[Row]]:
    """Return the column names and the rows below them, skipping any titles above."""
    tables = []
    for place, (_, line) in enumerate(lines[:-1]):
        if not any(map(_is_number, re.split(r'[\t;|,"]', line))):
            (_, names), (_, first) = _split(lines[place : place + 2])
            names = _names(names)
            numeric = [name for name, cell in zip(names, first) if _is_number(cell)]
            if numeric or not wanted.isdisjoint(names):
                tables.append(
                    (wanted.isdisjoint(numeric), wanted.isdisjoint(names), place)
                )
    if not tables:
        lines = [(0, 'value'), *_without_header(lines)]
    # The best header has a wanted name above a number. Next is one with a wanted name,
    # and last one with any name above a number.
    start = min(tables)[-1] if tables else 0
    (_, names), *rows = _split(lines[start:])
    header = _names(names)
    for number, cells in rows:
        if len(cells) > len(header):
            raise ConfigError(
                f'line {number} has {len(cells)} cells under {len(header)} names. '
                'Quote numbers with decimal commas, or use semicolons.'
            )
    return header, [row for row in rows if _names(row[1]) != header]


def _split(lines: list[Line]) -> list[Row]:
    """Split ``lines`` into cells, in the dialect of the first line."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    head = lines[0][1].rstrip(_DELIMITERS).lstrip('\t')
    used = [mark for mark in _DELIMITERS if mark in head]
    used = [m for m in used if m in lines[1][1]] or [m for m in used if m != ' ']
    if not used:
        return [(number, [line.strip(f'{_DELIMITERS}"')]) for number, line in lines]
    delimiter = sniffer.sniff(head, ''.join(used)).delimiter
    texts = (line.rstrip(f'{delimiter} ') for _, line in lines)
    rows = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    return [(n, [cell.strip() for cell in row]) for (n, _), row in zip(lines, rows)]


def _without_header(lines: list[Line]) -> list[Line]:
    lines = [(number, line.strip(f'{_DELIMITERS}"')) for number, line in lines]
    if not any(_is_number(line) for _, line in lines):
        raise ConfigError('it holds no numbers. Give a row for each validation.')
    heads = [re.match(r'(\d+),', line) for _, line in lines]
    counts = [int(head[1]) for head in heads if head]
    if len(counts) == len(lines) > 1 and counts == sorted(set(counts)):
        raise ConfigError(
            f'line {lines[0][0]}, {lines[0][1]!r}, may be two columns or one number '
            'with a decimal comma. Add a line of column names.'
        )
    return lines


def _column(rows: list[Row], index: int, counts: bool = False) -> list[float | None]:
    cells = {number: row[index] if index < len(row) else '' for number, row in rows}
    marks = set()
    for number, cell in cells.items():
        if counts and re.fullmatch(_THOUSANDS % '[.,]', cell):
            cells[number] = re.sub('[.,]', '', cell)
        elif cell and not _is_number(cell):
            raise ConfigError(
                f'line {number} has {cell!r} for a number. Mend or remove it.'
            )
        marks.update(re.findall('[.,]', cells[number])[-1:])
        if len(marks) > 1:
            raise ConfigError(
                f'line {number}, {cell!r}, has another decimal mark than the lines '
                'above. Use one kind, and no thousands separator.'
            )
    commas = {number: cell for number, cell in cells.items() if ',' in cell}
    if commas and all(re.fullmatch(_THOUSANDS % ',', c) for c in commas.values()):
        raise ConfigError(
            f'line {min(commas)}, {commas[min(commas)]!r}, may have a decimal comma or '
            'a thousands separator. Use decimal points, and no separator.'
        )
    return [_number(cell) if cell else None for cell in cells.values()]


def _names(cells: Sequence[str]) -> list[str]:
    return [' '.join(cell.casefold().split()) for cell in cells]


def _number(cell: str) -> float:
    text = re.sub(r"[\s'\udca0]", '', cell)  # the last is Windows' no-break space
    text = text.replace('\N{MINUS SIGN}', '-').removesuffix('%')
    if grouped := re.fullmatch(r'([-+]?\d{1,3}(?:([.,])\d{3})+)(?!\2)[.,](\d+)', text):
        text = f'{grouped[1].replace(grouped[2], "")}.{grouped[3]}'
    return float(text.replace(',', '.'))


def _is_number(cell: str) -> bool:
    try:
        _number(cell)
    except ValueError:
        return False
    return True
