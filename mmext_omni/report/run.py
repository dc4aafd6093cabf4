"""One run, joined from the jobs that led to its last."""

from __future__ import annotations

import csv
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..utils.errors import ConfigError
from ..utils.files import replacing
from .curves import Curve, sources_in, training_curves
from .evaluations import Evaluation, read_evaluations, read_tests
from .jobs import Job, is_job_folder, jobs_up_to, lineage, stops_of
from .spikes import Spike, largest_spikes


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
    #: By a metric's key, and then by the class.
    class_scores: Mapping[str, Mapping[str, Curve]] = field(default_factory=dict)
    spikes: Sequence[Spike] = ()

    @property
    def every_score(self) -> dict[str, Curve]:
        """The scores, and those of each class as ``KEY/CLASS``."""
        by_class = self.class_scores.items()
        named = {f'{k}/{name}': one for k, of in by_class for name, one in of.items()}
        return {**self.scores, **named}

    @property
    def iterations(self) -> int:
        """The last iteration that has been logged."""
        curves = (*self.losses.values(), *self.scores.values(), *self.rates.values())
        ends = [*map(max, curves), *(spike.iteration for spike in self.spikes)]
        return max(ends, default=0)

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
            **{f'score/{key}': curve for key, curve in self.every_score.items()},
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
    """Read the run in a work dir or, given a log folder, the run up to that job.

    Where nothing was trained, read the tests.
    """
    jobs, is_latest = jobs_up_to(folder)
    is_test = is_job_folder(folder) and not (jobs and jobs[-1].folder == folder)
    notes: list[str] = []
    if (is_test or not jobs) and (tests := read_tests(folder, notes)):
        scores, by_class, epochs = _score_curves(tests)
        return Run(name, {}, {}, scores, {}, epochs, [], notes, by_class)
    if not jobs:
        raise ConfigError(
            f'{folder} has no log of a training or a test. Give the work dir of a run, '
            'which holds folders such as 20240131_120000.'
        )
    return _read_training(name, jobs, is_latest)


def _read_training(name: str, jobs: Sequence[Job], is_latest: bool) -> Run:
    chain = lineage(jobs)
    parts, notes = list(zip(chain, stops_of(chain))), _notes(jobs, chain)
    histories = [(job.history, stop) for job, stop in parts if job.history]
    lines = [
        line
        for job, stop in parts
        for line in job.lines
        if line['iter'] <= stop and not job.history
    ]
    stretches = (
        s for one, stop in histories for s in one.stretches() if s.last <= stop
    )
    losses, samples, rates = training_curves(lines, stretches)
    work_dir = chain[-1].folder.parent if is_latest else None
    scores, by_class, epochs = _score_curves(read_evaluations(chain, work_dir, notes))
    spikes = largest_spikes(histories)
    if not (rates or losses or scores or spikes):
        raise ConfigError(
            f'{chain[-1].folder} has logged no values. Under a stock loop they come '
            "from LoggerHook, through the visualizer's LocalVisBackend. Wait for its "
            'first line or, for an earlier run in that work dir, give its log folder.'
        )
    if not (lines or histories):
        notes.append('There is no training line from LocalVisBackend.')
    last = chain[-1].history
    sources = (
        last.header.pass_lengths if last else sources_in(lines[-1] if lines else {})
    )
    if len(sources) > 1 and (unsized := [n for n in sources if n not in samples]):
        notes.append(f'The shares leave out {unsized}, whose samples are not counted.')
    resumed_at = [job.start for job in chain if job.start]
    return Run(
        name,
        losses,
        samples,
        scores,
        rates,
        epochs,
        resumed_at,
        notes,
        by_class,
        spikes,
    )


def _score_curves(
    evaluations: Sequence[Evaluation],
) -> tuple[dict[str, Curve], dict[str, dict[str, Curve]], dict[int, int]]:
    """Return a run's ``scores``, ``class_scores`` and ``epochs``."""
    scores: dict[str, Curve] = {}
    by_class: dict[str, dict[str, Curve]] = {}
    for evaluation in evaluations:
        for key, value in evaluation.scores.items():
            scores.setdefault(key, {})[evaluation.iter] = value
        for key, values in evaluation.by_class.items():
            for name, value in values.items():
                by_class.setdefault(key, {}).setdefault(name, {})[evaluation.iter] = (
                    value
                )
    return scores, by_class, {one.iter: one.epoch for one in evaluations if one.epoch}


def _notes(jobs: Sequence[Job], chain: Sequence[Job]) -> list[str]:
    notes = []
    if start := chain[0].start:
        notes.append(
            f'It was resumed at iteration {start:,}, from a run logged elsewhere.'
        )
    fresh = [
        j.folder.name
        for j in jobs
        if not j.start and (j.lines or j.finished) and j is not chain[0]
    ]
    if fresh:
        notes.append(
            f'This is the last run here. Others began in {", ".join(fresh)}. '
            'To see one of those, give its last log folder.'
        )
    counts = (
        len(j.history.broken_lines) if j.history else j.broken_lines for j in chain
    )
    if broken := sum(counts):
        notes.append(f'Left out {broken} broken line(s) of the log.')
    return notes
