"""The table of sources that a run starts with."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from rich.table import Column, Table
from rich.text import Text

from ..labels.entry import read_renames
from ..sources.like import LIKE
from ..sources.parse import is_dataloader_dict
from ..sources.pipeline_sync import has_pipelines_of, pipelines_of
from ..toolboxes.common.datasets import leaves, paths_of
from ..utils.settings import get_setting, type_name
from ..utils.tables import table_as_text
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
    """Work out each source's share of the steps, and its passes, up to ``stop``."""
    if not plan.mix.shares_are_known:
        sizes = ((s.name, s.rows, s.batch_size) for s in plan.sources.values())
        return [SourceSummary(*size, None, None) for size in sizes]
    cursor, steps = plan.cursor, max(plan.count_steps(stop), 1)
    batches = plan.mix.count_batches(cursor.iteration, stop, cursor.memory)
    summaries = []
    for name, source in plan.sources.items():
        length, count = source.pass_length, batches[name]
        passes = None if length is None else 0.0
        if length:
            passes = cursor.positions[name].in_passes(length) + count / length
        facts = source.rows, source.batch_size, count / steps, passes
        summaries.append(SourceSummary(name, *facts))
    return summaries


def format_table(summaries: Sequence[SourceSummary]) -> str:
    """Format the summaries in aligned columns of plain text."""
    numbers = (Column(title, justify='right') for title in _COLUMNS)
    table = Table('source', *numbers, box=None, pad_edge=False)
    for name, *values in summaries:
        pairs = zip(values, _COLUMNS.values())
        cells = ('?' if value is None else format(value, form) for value, form in pairs)
        table.add_row(Text(name), *cells)
    return table_as_text(table)


def format_origins(origins: Sequence[Origin]) -> str:
    """Format the table's second half; ``''`` for a run with one source."""
    table = Table(*Origin._fields, box=None, pad_edge=False)
    for origin in origins:
        table.add_row(*map(Text, origin))
    return f'\n\n{table_as_text(table)}' if len(origins) > 1 else ''


class Origin(NamedTuple):
    """A source's dataset, whose pipeline it has, and how its labels are mapped."""

    source: str
    dataset: str
    recipe: str
    labels: str


def origins_of(
    entries: Mapping[str, object], unmapped: Collection[str] = ()
) -> list[Origin]:
    """Describe the origin of each dataloader dict in ``entries``, main first.

    The sources in ``unmapped`` are known to keep their label numbers.
    """
    labels = {name: _labels(entry, name in unmapped) for name, entry in entries.items()}
    (main_name, main), *others = entries.items()
    origins = [Origin(main_name, describe_dataset(main), 'own', labels[main_name])]
    for name, entry in others:
        note = get_setting(entry, LIKE)
        pipeline = 'own'
        if has_pipelines_of(main, entry):
            pipeline = f"{main_name}'s"
        elif note and not (pipelines_of(entry) and 'pipeline' in note['wrote']):
            pipeline = f"{note['like']}'s"
        origins.append(Origin(name, describe_dataset(entry), pipeline, labels[name]))
    return origins


def describe_dataset(entry: object) -> str:
    """Name the class of a loader's dataset, and the first path that it reads."""
    if (dataset := get_setting(entry, 'dataset')) is None:
        return 'a ready loader'
    first, *others = leaves(dataset)
    words = [type_name(first), *list(paths_of(first).values())[:1]]
    if others:
        words.append(f'and {len(others)} more')
    return ' '.join(words)


def _labels(entry: object, is_unmapped: bool) -> str:
    labels = get_setting(entry, 'labels') if is_dataloader_dict(entry) else None
    if labels == 'own':
        return 'own'
    if is_unmapped:
        return 'no names'
    renames = read_renames(labels)
    spelt = {
        a: ' or '.join(b) if isinstance(b, tuple) else b for a, b in renames.items()
    }
    changes = [f'{a} -> {b}' if b else f'{a} dropped' for a, b in spelt.items()]
    if len(changes) > 3:
        changes[3:] = [f'and {len(changes) - 3} more']
    return ', '.join(['by name', *changes])
