"""Selects a run's scores, and tabulates each score's best and last value."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from ..toolboxes.common.metrics import scores_detections
from ..utils.errors import check_keys, list_some
from ..utils.tables import table_as_text
from .evaluations import RUNNING_MEAN
from .run import Run

# Words in a metric's name that tell which end is best. A metric that matches neither
# pattern, or both, is shown with both ends.
_BETTER_IF = dict(
    highest=re.compile(
        r'[am]?(acc|accuracy|iou|dice|fscore|precision|recall|ap|ar)'
        r'|top\d*|f1|auc|pck|pckh|pq|psnr|ssim'
    ),
    lowest=re.compile(r'loss|err|error|epe|nme|mpjpe|mae|r?mse|fid'),
)
_MOST_CLASSES = 12
_PICKS: dict[str, Callable[..., Any]] = dict(highest=max, lowest=min)


def ends_of(key: str) -> list[str]:
    """Return which ends of a score, ``'highest'`` or ``'lowest'``, may be its best.

    >>> ends_of('glossy/coco/bbox_mAP_50'), ends_of('top1_error')
    (['highest'], ['highest', 'lowest'])
    """
    name = key.removesuffix(RUNNING_MEAN).rpartition('/')[2].lower()
    words = re.findall('[a-z0-9]+', name)
    known = [end for end, kind in _BETTER_IF.items() if any(map(kind.fullmatch, words))]
    return ['highest'] if key == 'score' else known or list(_BETTER_IF)


def keep_matching(runs: Sequence[Run], patterns: Sequence[str]) -> list[Run]:
    """Return ``runs`` with only the scores whose key ends in one of ``patterns``."""

    def fits(key: str, pattern: str) -> bool:
        name = f'/{key.removesuffix(RUNNING_MEAN)}'
        return name.endswith(f'/{pattern}') or fnmatchcase(name, f'*/{pattern}')

    keys = list(dict.fromkeys(key for run in runs for key in run.every_score))
    check_keys(
        'score', [p for p in patterns if not any(fits(k, p) for k in keys)], keys
    )
    kept = {key for key in keys if any(fits(key, pattern) for pattern in patterns)}
    return [
        replace(
            run,
            scores={k: v for k, v in run.every_score.items() if k in kept},
            class_scores={},
        )
        for run in runs
    ]


def format_scores(run: Run) -> str:
    """Return a line about the run, a table of its scores, and its notes."""
    head = f'{run.name}: logged to iteration {run.iterations:,}'
    if run.resumed_at:
        head += f', over {len(run.resumed_at)} resume(s)'
    numbers = (Column(title, justify='right') for title in ('best', 'at', 'last', 'at'))
    table = Table('score', '', *numbers, box=None, pad_edge=False)
    for row in _rows(run):
        table.add_row(*map(Text, row))
    lines = table_as_text(table).splitlines() if run.scores else ['No evaluation.']
    lines += [*_lowest_classes(run), *_spikes(run)]
    lines += [f'note: {note}' for note in run.notes]
    return '\n'.join([head, *(f'  {line}' for line in lines)])


def _lowest_classes(run: Run) -> Iterator[str]:
    for key, by_name in run.class_scores.items():
        at = max(max(curve) for curve in by_name.values())
        last = {name: curve.get(at, math.nan) for name, curve in by_name.items()}
        known = sorted((v, name) for name, v in last.items() if not math.isnan(v))
        listed = list_some([f'{name} {v:.4g}' for v, name in known], _MOST_CLASSES)
        yield f'{key} by class at {at:,}, lowest first: {listed}'


def _spikes(run: Run) -> Iterator[str]:
    for spike in run.spikes:
        loss = 'or its gradient was not finite'
        if math.isfinite(spike.loss):
            loss = f'was {spike.loss:.4g}, {spike.ratio:.1f} times its usual highest,'
        yield (
            f'spike: the loss of {spike.source!r} {loss} at iteration '
            f'{spike.iteration:,} on rank {spike.rank}'
        )
        yield f'  {spike.command}'


def _rows(run: Run) -> Iterator[list[str]]:
    for key, curve in run.scores.items():

        def cells(at: int, value: float) -> list[str]:
            epoch = f' (epoch {run.epochs[at]})' if at in run.epochs else ''
            return [f'{value:.6g}', f'{at:,}{epoch}']

        if all(value == -1 and scores_detections(key) for value in curve.values()):
            continue  # COCO's mark for a size that the set has no objects of
        known = [point for point in curve.items() if not math.isnan(point[1])]
        last = max(curve.items())
        for end in ends_of(key):
            best = _PICKS[end](known, key=lambda point: point[1], default=last)
            yield [key, end, *cells(*best), *cells(*last)]
