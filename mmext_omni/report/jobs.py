"""The log folders of a work dir: one for each time that a Runner was started in it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..state.train_history import TrainHistory
from ..utils.errors import ConfigError
from ..utils.settings import Settings

_FOLDER = re.compile(r'\d{8}_\d{6}')
# mmengine's own lines in the text log.
_RESUMED = re.compile(r' - resumed epoch: \d+, iter: (\d+)$', re.MULTILINE)
_EPOCH_LENGTH = re.compile(r' - Epoch\(train\) *\[\d+\]\[ *\d+/(\d+)\]')
_SAVED = re.compile(r' - Saving checkpoint at (\d+) (iterations|epochs)$', re.MULTILINE)
_BEGAN_TRAINING = ' - Checkpoints will be saved to '
_KEEPS_HISTORY = re.compile(r'Omni((Epoch|Iter)TrainLoop|ValLoop|EvalHook)')
_WANTED = re.compile(r'(loss|samples|passes)([/.].+)?|(.+[._])?lr|iter')


class Validation(NamedTuple):
    """A line of results, and how many of the job's training lines precede it."""

    place: int
    step: int
    scores: Settings


@dataclass
class Job:
    """What one start of a Runner has logged."""

    folder: Path
    #: The iteration that the job resumed from, or 0.
    start: int = 0
    #: Whether the job began training. A test, or a job that failed at once, did not.
    trained: bool = False
    #: Whether its config keeps an evaluation history; ``None`` if that is not known.
    keeps_history: bool | None = None
    epoch_length: int | None = None
    #: The iterations at which its text log says that it began to save.
    saved: set[int] = field(default_factory=set)
    lines: list[dict[str, Any]] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    broken_lines: int = 0
    #: Its own record, which an Omni train loop writes, and how far that goes.
    history: TrainHistory | None = None
    finished: int = 0

    def may_have_reached(self, iteration: int) -> bool:
        """Return whether the job may have trained as far as ``iteration``.

        Its last line lags behind, by up to two intervals at the end of an epoch.
        """
        if self.history is not None:
            return iteration <= self.finished
        marks = [self.start, *(line['iter'] for line in self.lines)]
        interval = max((b - a for a, b in zip(marks, marks[1:])), default=0)
        return iteration <= marks[-1] + 2 * interval


def is_job_folder(path: Path) -> bool:
    """Return whether ``path`` has the name and the contents of a log folder."""
    has_logs = (path / 'vis_data').is_dir() or (path / f'{path.name}.log').is_file()
    return bool(_FOLDER.fullmatch(path.name)) and has_logs


def read_job(folder: Path) -> Job:
    """Read a job's log folder, which may be incomplete: running, or killed."""
    job = Job(folder)
    data = folder / 'vis_data'
    # The first has only `LoggerHook`'s lines, and so none of other hooks' scalars.
    scalars = _text(data / f'{folder.name}.json') or _text(data / 'scalars.json')
    for text in filter(str.strip, scalars.split('\n')):
        _add_line(job, text)

    log = _text(folder / f'{folder.name}.log')
    job.trained = bool(job.lines) or _BEGAN_TRAINING in log
    if resumed := _RESUMED.search(log):
        job.start = int(resumed[1])
    elif job.lines and ' - INFO - ' not in log:
        # Without a text log, take the start to be one interval before the first line.
        first = job.lines[0]['iter']
        interval = job.lines[1]['iter'] - first if len(job.lines) > 1 else 0
        job.start = max(first - (interval or first), 0)
    if length := _EPOCH_LENGTH.search(log):
        job.epoch_length = int(length[1])
    units = dict(iterations=1, epochs=job.epoch_length or 0)
    job.saved = {int(count) * units[unit] for count, unit in _SAVED.findall(log)}
    if history := TrainHistory.find(folder):
        ends = [(one.last, one.is_saved) for one in history.stretches()]
        job.history, job.trained, job.start = history, True, history.header.start
        job.saved = {last for last, is_saved in ends if is_saved}
        job.finished = max((last for last, _ in ends), default=job.start)
    config = _text(data / 'config.py')
    if config.strip():
        job.keeps_history = bool(_KEEPS_HISTORY.search(config))
    return job


def jobs_up_to(folder: Path) -> tuple[list[Job], bool]:
    """Return the jobs that trained in a work dir or, given a log folder, up to that.

    The second result is whether they go up to the work dir's last.
    """
    if not folder.is_dir():
        raise ConfigError(f'{folder} is no folder. Give the work dir of a run.')
    work_dir = folder.parent if is_job_folder(folder) else folder
    folders = sorted(filter(is_job_folder, work_dir.iterdir()))
    every = [job for job in map(read_job, folders) if job.trained]
    jobs = [j for j in every if folder == work_dir or j.folder.name <= folder.name]
    return jobs, len(jobs) == len(every)


def stops_of(chain: Sequence[Job]) -> list[float]:
    """Return the last iteration of each job of a ``lineage`` that was not redone."""
    return [*(job.start for job in chain[1:]), math.inf]


def lineage(jobs: Sequence[Job]) -> list[Job]:
    """Return the last of ``jobs``, after the jobs whose checkpoints led to it."""
    chain = [len(jobs) - 1]
    while True:
        start = jobs[chain[0]].start
        earlier = [n for n in range(chain[0]) if jobs[n].start < start]
        if not earlier:
            break
        saving = [n for n in earlier if start in jobs[n].saved]
        fitting = [n for n in earlier if jobs[n].may_have_reached(start)]
        chain.insert(0, (saving or fitting or earlier)[-1])
    return [jobs[number] for number in chain]


def _text(path: Path) -> str:
    return path.read_text('utf-8-sig', errors='replace') if path.is_file() else ''


def _add_line(job: Job, text: str) -> None:
    try:
        line = json.loads(text)
        step = int(line.pop('step'))
    except (ValueError, TypeError, KeyError, AttributeError):
        job.broken_lines += 1
        return
    level = 'train/' if 'train/lr' in line else ''  # under `log_with_hierarchy`
    if 'iter' in line or f'{level}lr' in line:
        named = ((key.removeprefix(level), value) for key, value in line.items())
        job.lines.append(
            {k: v for k, v in named if _WANTED.fullmatch(k)} | {'iter': step}
        )
    else:
        level = 'val/' if all(key.startswith('val/') for key in line) else ''
        scores = {key.removeprefix(level): value for key, value in line.items()}
        job.validations.append(Validation(len(job.lines), step, scores))
