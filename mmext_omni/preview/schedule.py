"""A recorded schedule, as a table and as a summary."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..planning.summary import Origin, SourceSummary, format_origins, format_table
from ..utils.errors import check_choice
from ..utils.files import replacing

EXPORT_SUFFIXES = ('.csv', '.json')


@dataclass(frozen=True, eq=False)
class Shares:
    """Each source's share between consecutive ``edges``, which are iterations."""

    of: str
    edges: np.ndarray
    by_source: Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Schedule:
    """What ``preview_schedule`` returns.

    Attributes:
        name: The config's name.
        parameter: ``'lr'``, ``'momentum'`` or ``'wd'``.
        curves: The value at every iteration, for each distinct parameter group, by
            its label. The optimizer's first group is first.
        by_epoch: Whether the run counts epochs.
        epoch_length: The iterations per epoch, if known.
        ngpus: The world size.
        accumulation: The steps in an optimizer step.
        lr_scale: The factor of ``auto_scale_lr``.
        sources: Each source's rows, batch size, share of steps and passes.
        shares: The sources' shares over time, if there are several.
        notes: What was left out or assumed.
        origins: Each source's dataset, pipeline and labels.
        classes: The table of classes, as text.
        resumed_at: The checkpoint's iteration. Unknown values before it are NaN.
    """

    name: str
    parameter: str
    curves: Mapping[str, np.ndarray]
    by_epoch: bool
    epoch_length: int | None
    ngpus: int
    accumulation: int
    lr_scale: float
    sources: Sequence[SourceSummary]
    shares: Shares | None
    notes: Sequence[str]
    origins: Sequence[Origin] = ()
    classes: str = ''
    resumed_at: int = 0

    def __len__(self) -> int:
        return len(next(iter(self.curves.values())))

    def columns(self) -> dict[str, np.ndarray]:
        """Return the table's columns: ``iter``, ``epoch``, and each group's values."""
        iterations = np.arange(len(self))
        if self.by_epoch:
            epochs = iterations // (self.epoch_length or 1)
        else:
            epochs = np.zeros_like(iterations)
        (_, first), *others = self.curves.items()
        named = {f'{self.parameter}/{label}': values for label, values in others}
        return {'iter': iterations, 'epoch': epochs, self.parameter: first, **named}

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write ``columns`` to a file, a row per iteration.

        Args:
            path: The file, which ends in ``.csv`` or ``.json``.
        """
        path, columns = Path(path), self.columns()
        check_choice("the export's suffix", path.suffix.lower(), EXPORT_SUFFIXES)
        blocks = (slice(start, start + 10_000) for start in range(0, len(self), 10_000))
        lists = ([_listed(column[b]) for column in columns.values()] for b in blocks)
        rows = (row for block in lists for row in zip(*block))
        with (
            replacing(path) as draft,
            draft.open('w', newline='', encoding='utf-8') as file,
        ):
            if path.suffix.lower() == '.csv':
                writer = csv.writer(file, lineterminator='\n')
                writer.writerow(columns)
                writer.writerows(rows)
                return
            for number, row in enumerate(rows):
                file.write(',\n' if number else '[\n')
                file.write(json.dumps(dict(zip(columns, row))))
            file.write('\n]\n')

    def summary(self) -> str:
        """Describe the run in a few lines.

        The peak and the final value are those of the highest group.
        """
        top = max(self.curves.values(), key=np.nanmax)
        peak = np.nanargmax(top)
        batch = self.sources[0].batch_size
        facts = {'iterations': f'{len(self):,}'}
        if self.epoch_length:
            facts['iterations per epoch'] = f'{self.epoch_length:,}'
        if batch:
            total = batch * self.ngpus
            facts['total batch'] = f'{total:,} ({batch} a GPU, on {self.ngpus})'
        if self.accumulation > 1:
            facts['accumulation'] = f'{self.accumulation} steps'
        facts['LR scale'] = f'{self.lr_scale:g}'
        if len(self.curves) > 1:
            facts['distinct groups'] = str(len(self.curves))
        facts[f'peak {self.parameter}'] = f'{top[peak]:.6g} at iteration {peak:,}'
        facts[f'final {self.parameter}'] = f'{top[-1]:.6g}'
        lines = [f'{key:22}{value}' for key, value in facts.items()]
        table = format_table(self.sources) + format_origins(self.origins)
        for text in filter(None, [table, self.classes]):
            lines += ['', *text.splitlines()]
        if self.notes:
            lines += ['', *(f'note: {note}' for note in self.notes)]
        return '\n'.join([self.name, *(f'  {line}'.rstrip() for line in lines)])


def _listed(values: np.ndarray) -> list[float | None]:
    """Return ``values`` as a list, with ``None`` for NaN.

    ``None`` is an empty cell in a CSV, and JSON cannot hold NaN.
    """
    is_unknown = np.isnan(values)
    if is_unknown.any():
        values = np.where(is_unknown, np.array(None), values)
    return values.tolist()
