"""A run's scores: from its evaluation history or, under stock loops, from its log."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..evaluation.history import HISTORY_FILE, read_records
from ..utils.settings import Settings
from .jobs import Job, Validation

#: mmengine logs a result with such a key as the mean of its last ten.
_AVERAGED = re.compile('loss|time|grad_norm')
RUNNING_MEAN = ' (running mean)'


class Evaluation(NamedTuple):
    """Scores, after so many iterations and epochs. ``epoch`` is 0 if not counted."""

    iter: int
    epoch: int
    scores: dict[str, float]


def read_evaluations(
    jobs: Sequence[Job], work_dir: Path | None, notes: list[str]
) -> list[Evaluation]:
    """Those of a lineage. ``work_dir`` is given if its history is the lineage's."""
    history = work_dir and work_dir / HISTORY_FILE
    recorded: list[Evaluation] = []
    logging_jobs = len(jobs)
    if history and history.is_file() and jobs[-1].keeps_history is not False:
        records = read_records(history)
        if broken := records.count(None):
            notes.append(f'Left out {broken} broken line(s) of {HISTORY_FILE}.')
        for record in filter(None, records):
            scores = _numbers(record['metrics'])
            recorded.append(Evaluation(record['iter'], record.get('epoch', 0), scores))
        # A history begins with the first job after the last stock one.
        stock = [n for n, job in enumerate(jobs) if job.keeps_history is False]
        logging_jobs = stock[-1] + 1 if stock else 0
    stops = [*(job.start for job in jobs[1:]), math.inf]
    logged = [
        evaluation
        for job, stop in zip(jobs[:logging_jobs], stops)
        for evaluation in _logged(job, notes)
        if evaluation.iter <= stop
    ]
    return logged + recorded


def _numbers(metrics: Settings) -> dict[str, float]:
    known = {key: math.nan if v is None else v for key, v in metrics.items()}
    return {key: v for key, v in known.items() if isinstance(v, (int, float))}


def _logged(job: Job, notes: list[str]) -> Iterator[Evaluation]:
    earliest = 0 if job.keeps_history else job.start + 1
    for validation in job.validations:
        scores = {}
        for key, value in _numbers(validation.scores).items():
            if key not in ('time', 'data_time'):
                is_mean = _AVERAGED.search(key) and not job.keeps_history
                scores[key + RUNNING_MEAN * bool(is_mean)] = value
        iteration, epoch = _moment(job, validation, earliest, notes)
        earliest = iteration + 1
        yield Evaluation(iteration, epoch, scores)


def _moment(
    job: Job, validation: Validation, earliest: int, notes: list[str]
) -> tuple[int, int]:
    """Its ``step`` is the iteration or the epoch, and its neighbours tell which."""
    place, step, _ = validation
    before = job.lines[place - 1]['iter'] if place else job.start
    after = job.lines[place]['iter'] if place < len(job.lines) else math.inf
    before = max(before, earliest)
    if before <= step < after:
        length = job.epoch_length
        return step, step // length if length and step % length == 0 else 0
    if job.epoch_length and before <= step * job.epoch_length < after:
        return step * job.epoch_length, step
    note = (
        'The log does not give the iteration of its validations. Each stands at the '
        'earliest that the lines before it allow.'
    )
    notes.extend([note] * (note not in notes))
    return before, step
