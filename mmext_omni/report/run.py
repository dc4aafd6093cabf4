"""One run, joined from the jobs that led to its last."""

from __future__ import annotations

import csv
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..utils.errors import ConfigError
from ..utils.files import replacing
from .curves import Curve, loss_curves, rate_curves, sample_curves, sources_in
from .evaluations import read_evaluations
from .jobs import Job, is_job_folder, lineage, read_job


@dataclass(frozen=True)
class Run:
    """A run's curves: losses and samples by source, scores and rates by their key."""

    name: str
    losses: dict[str, Curve]
    samples: dict[str, Curve]
    scores: dict[str, Curve]
    rates: dict[str, Curve]
    #: The completed epochs at each evaluation's iteration, in an epoch loop.
    epochs: dict[int, int]
    resumed_at: Sequence[int]
    notes: Sequence[str]

    @property
    def iterations(self) -> int:
        """The last iteration that has been logged."""
        curves = (*self.losses.values(), *self.scores.values(), *self.rates.values())
        return max((max(curve) for curve in curves), default=0)

    def shares(
        self, most: int | None = None
    ) -> tuple[list[int], dict[str, np.ndarray]]:
        """Return the edges of up to ``most`` stretches, and each source's shares."""
        marks = sorted({mark for curve in self.samples.values() for mark in curve})
        if not marks:
            return [], {}
        stride = math.ceil(len(marks) / (most or len(marks)))
        edges = [0, *marks[(len(marks) - 1) % stride :: stride]]
        drawn = np.array([_drawn(curve, edges) for curve in self.samples.values()])
        with np.errstate(invalid='ignore'):
            return edges, dict(zip(self.samples, drawn / drawn.sum(axis=0)))

    def export(self, path: Path) -> None:
        """Write a CSV file, with a row for each iteration that has any value."""
        edges, shares = self.shares()
        columns: dict[str, Mapping[int, float]] = {
            'epoch': self.epochs,
            **self.rates,
            **{f'loss/{name}': curve for name, curve in self.losses.items()},
            **{f'samples/{name}': curve for name, curve in self.samples.items()},
            **{
                f'share/{n}': dict(zip(edges[1:], s.tolist()))
                for n, s in shares.items()
            },
            **{f'score/{key}': curve for key, curve in self.scores.items()},
        }
        with (
            replacing(path) as draft,
            draft.open('w', newline='', encoding='utf-8') as file,
        ):
            writer = csv.writer(file, lineterminator='\n')
            writer.writerow(['iter', *columns])
            for mark in sorted(
                {mark for column in columns.values() for mark in column}
            ):
                writer.writerow(
                    [mark, *(column.get(mark) for column in columns.values())]
                )


def _drawn(samples: Curve, edges: Sequence[int]) -> np.ndarray:
    """Return how many samples were drawn between consecutive ``edges``.

    A count starts again if its source was removed and added.
    """
    marks, counts = np.array(list(samples)), np.array(list(samples.values()))
    steps = np.diff(counts, prepend=0)
    total = np.append(0, np.where(steps < 0, counts, steps).cumsum())
    return np.diff(total[marks.searchsorted(edges, side='right')])


def read_run(folder: Path, name: str) -> Run:
    """Read the run in a work dir or, given a log folder, the run up to that job."""
    if not folder.is_dir():
        raise ConfigError(f'{folder} is no folder. Give the work dir of a run.')
    work_dir = folder.parent if is_job_folder(folder) else folder
    folders = sorted(filter(is_job_folder, work_dir.iterdir()))
    all_jobs = [job for job in map(read_job, folders) if job.trained]
    jobs = [j for j in all_jobs if folder == work_dir or j.folder.name <= folder.name]
    if not jobs:
        raise ConfigError(
            f'{folder} has no log of a training. Give the work dir of a run, which '
            'holds folders such as 20240131_120000.'
        )
    chain = lineage(jobs)
    notes = _notes(jobs, chain)
    stops = [*(job.start for job in chain[1:]), math.inf]
    lines = [
        line
        for job, stop in zip(chain, stops)
        for line in job.lines
        if line['iter'] <= stop
    ]

    scores: dict[str, Curve] = defaultdict(dict)
    epochs = {}
    is_latest = jobs[-1] is all_jobs[-1]
    evaluations = read_evaluations(chain, work_dir if is_latest else None, notes)
    for iteration, epoch, results in evaluations:
        if epoch:
            epochs[iteration] = epoch
        for key, value in results.items():
            scores[key][iteration] = value
    if not lines and not scores:
        raise ConfigError(
            f'{chain[-1].folder} has logged no values. They come from LoggerHook, '
            "through the visualizer's LocalVisBackend. Wait for its first line or, for "
            'an earlier run in that work dir, give its log folder.'
        )
    if not lines:
        notes.append('There is no training line from LocalVisBackend.')
    samples = sample_curves(lines)
    last_sources = sources_in(lines[-1]) if lines else {}
    if unsized := [name for name in last_sources if name not in samples]:
        notes.append(f'The shares leave out {unsized}, whose samples are not counted.')
    losses, rates = loss_curves(lines), rate_curves(lines)
    resumed_at = [job.start for job in chain if job.start]
    return Run(name, losses, samples, dict(scores), rates, epochs, resumed_at, notes)


def _notes(jobs: Sequence[Job], chain: Sequence[Job]) -> list[str]:
    notes = []
    if start := chain[0].start:
        notes.append(
            f'It was resumed at iteration {start:,}, from a run logged elsewhere.'
        )
    fresh = [
        j.folder.name for j in jobs if not j.start and j.lines and j is not chain[0]
    ]
    if fresh:
        notes.append(
            f'Left out what started afresh in {", ".join(fresh)}. For an earlier run, '
            'give its last log folder.'
        )
    if broken := sum(job.broken_lines for job in chain):
        notes.append(f'Left out {broken} broken line(s) of the log.')
    return notes
