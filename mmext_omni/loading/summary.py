"""The table of sources that a run starts with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .plan import Plan


class SourceSummary(NamedTuple):
    """What a run will take from one source; ``None`` where that cannot be known."""

    name: str
    rows: int | None
    batch_size: int | None
    share: float
    passes: float | None


def summarize(plan: Plan, stop: int) -> list[SourceSummary]:
    """Each source's share of the steps up to ``stop``, and its passes by then."""
    span = plan.iteration, stop, plan.memory
    batches, steps = plan.mix.count_batches(*span), plan.mix.count_steps(*span)
    return [
        SourceSummary(
            name,
            source.rows,
            source.batch_size,
            batches[name] / max(steps, 1),
            source.pass_length and source.passes + batches[name] / source.pass_length,
        )
        for name, source in plan.sources.items()
    ]


def format_table(summaries: Sequence[SourceSummary]) -> str:
    """The summaries in aligned columns."""
    formats = (',', '', '.1%', ',.2f')
    rows = [('source', 'rows', 'batch size', 'share of steps', 'passes')]
    for name, *values in summaries:
        cells = ('?' if v is None else format(v, f) for v, f in zip(values, formats))
        rows.append((name, *cells))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return '\n'.join(
        '  '.join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )
