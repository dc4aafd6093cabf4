"""The table of sources that a run starts with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rich.table import Column, Table
from rich.text import Text

from ..mixing import AutoMix
from ..sources.origins import Origin
from ..tables import table_as_text
from .plan import Plan

_COLUMNS = {'rows': ',', 'batch size': '', 'share of steps': '.1%', 'passes': ',.2f'}


class SourceSummary(NamedTuple):
    """What a run will take from one source; ``None`` where that cannot be known."""

    name: str
    rows: int | None
    batch_size: int | None
    share: float | None
    passes: float | None


def summarize(plan: Plan, stop: int) -> list[SourceSummary]:
    """Each source's share of the steps up to ``stop``, and its passes by then."""
    if isinstance(plan.mix, AutoMix):
        sizes = ((s.name, s.rows, s.batch_size) for s in plan.sources.values())
        return [SourceSummary(*size, None, None) for size in sizes]
    cursor, steps = plan.cursor, max(plan.count_steps(stop), 1)
    batches = plan.mix.count_batches(cursor.iteration, stop, cursor.memory)
    summaries = []
    for name, source in plan.sources.items():
        length, count = source.pass_length, batches[name]
        passes = length and cursor.positions[name].in_passes(length) + count / length
        facts = source.rows, source.batch_size, count / steps, passes
        summaries.append(SourceSummary(name, *facts))
    return summaries


def format_table(summaries: Sequence[SourceSummary]) -> str:
    """The summaries in aligned columns of plain text."""
    numbers = (Column(title, justify='right') for title in _COLUMNS)
    table = Table('source', *numbers, box=None, pad_edge=False)
    for name, *values in summaries:
        pairs = zip(values, _COLUMNS.values())
        cells = ('?' if value is None else format(value, form) for value, form in pairs)
        table.add_row(Text(name), *cells)
    return table_as_text(table)


def format_origins(origins: Sequence[Origin]) -> str:
    """The table's second half, which a run with one source does without."""
    table = Table(*Origin._fields, box=None, pad_edge=False)
    for origin in origins:
        table.add_row(*map(Text, origin))
    return f'\n\n{table_as_text(table)}' if len(origins) > 1 else ''
