"""A run's scores: from its evaluation history or, under stock loops, from its log."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from ..evaluation.history import HISTORY_FILE, read_records
from ..utils.settings import Settings
from .jobs import Job, Validation, is_job_folder, stops_of

#: mmengine logs a result with such a key as the mean of its last ten.
_AVERAGED = re.compile('loss|time|grad_norm')
_TIMES = ('time', 'data_time')
RUNNING_MEAN = ' (running mean)'


class Evaluation(NamedTuple):
    """Scores, after so many iterations and epochs. ``epoch`` is 0 if not counted."""

    iter: int
    epoch: int
    scores: dict[str, float]
    #: By a metric's key, and then by the class.
    by_class: Mapping[str, Mapping[str, float]] = MappingProxyType({})


def read_evaluations(
    jobs: Sequence[Job], work_dir: Path | None, notes: list[str]
) -> list[Evaluation]:
    """Return the evaluations of a lineage of ``jobs``.

    ``work_dir`` is given only if its history file belongs to that lineage.
    """
    history = work_dir / HISTORY_FILE if work_dir else None
    recorded: list[Evaluation] = []
    logging_jobs = len(jobs)
    if history and history.is_file() and jobs[-1].keeps_history is not False:
        recorded = recorded_in(history, notes)
        # A history begins with the first job after the last stock one.
        stock = [n for n, job in enumerate(jobs) if job.keeps_history is False]
        logging_jobs = stock[-1] + 1 if stock else 0
    logged = [
        evaluation
        for job, stop in zip(jobs[:logging_jobs], stops_of(jobs))
        for evaluation in _logged_evaluations(job, notes)
        if evaluation.iter <= stop
    ]
    return logged + recorded


def recorded_in(history: Path, notes: list[str]) -> list[Evaluation]:
    """Return the evaluations in a history file."""
    records = read_records(history)
    if broken := records.count(None):
        notes.append(f'Left out {broken} broken line(s) of {HISTORY_FILE}.')
    return [
        Evaluation(
            record['iter'],
            record.get('epoch', 0),
            _numbers(record['metrics']),
            {key: _numbers(one) for key, one in record.get('classes', {}).items()},
        )
        for record in filter(None, records)
    ]


def read_tests(folder: Path, notes: list[str]) -> list[Evaluation]:
    """Return the results of the test in a log folder, or of those in a work dir."""
    evaluations = []
    for job in [folder] if is_job_folder(folder) else sorted(folder.iterdir()):
        results = job / f'{job.name}.json'  # all that a stock test loop leaves
        if is_job_folder(job) and (job / HISTORY_FILE).is_file():
            evaluations += recorded_in(job / HISTORY_FILE, notes)
        elif is_job_folder(job) and results.is_file():
            scores = _numbers(json.loads(results.read_text('utf-8-sig')))
            named = {f'test/{k}': v for k, v in scores.items() if k not in _TIMES}
            evaluations.append(Evaluation(0, 0, named))
    keys = [(one.iter, key) for one in evaluations for key in one.scores]
    if len(set(keys)) < len(keys):
        notes.append(
            'Several tests are of the same iteration, and the last is shown. For '
            'another, give its log folder.'
        )
    return evaluations


def _numbers(metrics: Settings) -> dict[str, float]:
    known = {key: math.nan if v is None else v for key, v in metrics.items()}
    return {key: v for key, v in known.items() if isinstance(v, (int, float))}


def _logged_evaluations(job: Job, notes: list[str]) -> Iterator[Evaluation]:
    earliest = 0 if job.keeps_history else job.start + 1
    for validation in job.validations:
        scores = {}
        for key, value in _numbers(validation.scores).items():
            if key not in _TIMES:
                is_mean = _AVERAGED.search(key) and not job.keeps_history
                scores[key + RUNNING_MEAN if is_mean else key] = value
        iteration, epoch = _iteration_and_epoch(job, validation, earliest, notes)
        earliest = iteration + 1
        yield Evaluation(iteration, epoch, scores)


def _iteration_and_epoch(
    job: Job, validation: Validation, earliest: int, notes: list[str]
) -> tuple[int, int]:
    """Return the iteration and the epoch of a validation.

    Its ``step`` may be either, and the training lines around it tell which.
    """
    place, step, _ = validation
    before = job.lines[place - 1]['iter'] if place else job.start
    after = job.lines[place]['iter'] if place < len(job.lines) else math.inf
    before = max(before, earliest)
    if before <= step < after:
        length = job.epoch_length
        if length and step % length == 0:
            return step, step // length
        return step, 0
    if job.epoch_length and before <= step * job.epoch_length < after:
        return step * job.epoch_length, step
    note = (
        'The log does not give the iteration of its validations. Each stands at the '
        'earliest that the lines before it allow.'
    )
    if note not in notes:
        notes.append(note)
    return before, step
