"""Reads validation results from a history file, or from a CSV as people save it."""

from __future__ import annotations

import codecs
import csv
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import ConfigError, blame

_DELIMITERS = '\t;|,'
_COUNTERS = ('epoch', 'iter', 'iteration', 'step')
_NOT_VALUES = (*_COUNTERS, '', 'wall time')

Row = tuple[int, list[str]]


def read_metrics(path: str | os.PathLike[str], monitors: Sequence[str]) -> list[Any]:
    """The results in a file, in a form that ``DryLRLoop`` takes as ``metrics``."""
    if not Path(path).is_file():
        raise ConfigError(f'there is no metrics file at {os.fspath(path)!r}.')
    text = _decode(Path(path).read_bytes())
    with blame(os.fspath(path)):
        if text.lstrip().startswith('['):
            return json.loads(text)
        if text.lstrip().startswith('{'):
            return [json.loads(line) for line in text.splitlines() if line.strip()]
        return _read_table(text, list(dict.fromkeys(monitors)))


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode('utf-16')
    try:
        return data.decode('utf-8-sig')
    except UnicodeDecodeError:
        return data.decode('cp1252', errors='replace')


def _read_table(text: str, monitors: list[str]) -> list[Any]:
    lines = [
        (number, line)
        for number, line in enumerate(text.replace('\x1a', '').splitlines(), 1)
        if line.strip(f'{_DELIMITERS}" ') and not re.match(r'"?(#|sep=)', line.lstrip())
    ]
    header, rows = _split(lines, monitors)
    if not rows:
        raise ConfigError('it holds no numbers. Give a row for each validation.')
    rows = _in_order(header, [row for row in rows if _names(row[1]) != header])
    if all(_name(monitor) in header for monitor in monitors) and monitors:
        columns = [_column(rows, header.index(_name(monitor))) for monitor in monitors]
        complete = (values for values in zip(*columns) if None not in values)
        return [dict(zip(monitors, values)) for values in complete]
    candidates = [n for n, name in enumerate(header) if name not in _NOT_VALUES]
    if len(candidates) != 1 or len(monitors) > 1:
        raise ConfigError(
            f'its columns are {header}, but the run monitors {monitors}. Name a column '
            'after each of those.'
        )
    return [value for value in _column(rows, candidates[0]) if value is not None]


def _split(
    lines: list[tuple[int, str]], monitors: list[str]
) -> tuple[list[str], list[Row]]:
    """The column names, and the rows below them. Titles may stand above."""
    for delimiter in [*_DELIMITERS, ' ']:
        rows = [(number, _cells(line, delimiter)) for number, line in lines]
        first = _first_data_row(rows, monitors)
        if (
            first
            and len(rows[first - 1][1]) > 1
            and any(len(c) > 1 for _, c in rows[first:])
        ):
            header = _names(rows[first - 1][1])
            for number, cells in rows[first:]:
                if len(cells) > len(header):
                    raise ConfigError(
                        f'line {number} has {len(cells)} cells under {len(header)} '
                        'names. Quote numbers with decimal commas, or use semicolons.'
                    )
            return header, rows[first:]
    rows = [(number, [line.strip(f'{_DELIMITERS}" ')]) for number, line in lines]
    first = _first_data_row(rows, monitors)
    if first is None:
        return [], []
    if first == 0:
        _refuse_unnamed_counter(rows)
    return _names(rows[first - 1][1]) if first else ['value'], rows[first:]


def _first_data_row(rows: list[Row], monitors: list[str]) -> int | None:
    wanted = {*map(_name, monitors), *_COUNTERS}
    for index, (_, cells) in enumerate(rows[:-1]):
        if wanted & set(_names(cells)) and not any(map(_is_number, cells)):
            return index + 1
    numeric = (i for i, (_, cells) in enumerate(rows) if any(map(_is_number, cells)))
    return next(numeric, None)


def _refuse_unnamed_counter(rows: list[Row]) -> None:
    heads = [re.match(r'(\d+),', cells[0]) for _, cells in rows]
    counts = [int(head[1]) for head in heads if head]
    if len(counts) == len(rows) > 1 and counts == sorted(set(counts)):
        raise ConfigError(
            f'line {rows[0][0]}, {rows[0][1][0]!r}, may be two columns or one number '
            'with a decimal comma. Add a line of column names.'
        )


def _in_order(header: list[str], rows: list[Row]) -> list[Row]:
    """Sorted by the epoch or iteration column, if there is one."""
    counters = [
        _column(rows, n, counts=True)
        for n, name in enumerate(header)
        if name in _COUNTERS
    ]
    if not counters or any(None in column for column in counters):
        return rows
    return [row for _, row in sorted(zip(zip(*counters), rows))]


def _column(rows: list[Row], index: int, counts: bool = False) -> list[float | None]:
    values: list[float | None] = []
    marks = set()
    for number, cells in rows:
        cell = cells[index] if index < len(cells) else ''
        if cell and not _is_number(cell):
            raise ConfigError(
                f'line {number} has {cell!r} for a number. Mend or remove it.'
            )
        marks.update(re.findall(r'[.,]', cell)[-1:])
        if len(marks) > 1 and not counts:
            raise ConfigError(
                f'line {number}, {cell!r}, has another decimal mark than the lines '
                'above. Use one kind, and no thousands separator.'
            )
        whole = counts and re.fullmatch(r'\d{1,3}([.,]\d{3})+', cell)
        values.append(
            _number(re.sub('[.,]', '', cell) if whole else cell) if cell else None
        )
    return values


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _name(cell: str) -> str:
    return ' '.join(cell.casefold().split())


def _names(cells: list[str]) -> list[str]:
    return [_name(cell) for cell in cells]


def _number(cell: str) -> float:
    text = re.sub(r"[\s']", '', cell).replace('\N{MINUS SIGN}', '-').removesuffix('%')
    if grouped := re.fullmatch(r'([-+]?\d{1,3}(?:([.,])\d{3})+)(?!\2)[.,](\d+)', text):
        text = f'{grouped[1].replace(grouped[2], "")}.{grouped[3]}'
    return float(text.replace(',', '.'))


def _is_number(cell: str) -> bool:
    try:
        _number(cell)
    except ValueError:
        return False
    return True
