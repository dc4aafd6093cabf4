"""Divides the curves of some runs among panels that can still be read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from .curves import MAIN, Curve
from .run import Run

_MOST_METRICS = 6
_MOST_ON_REQUEST = 36
#: The most names in a panel of one run, where colours tell them apart.
_MOST_NAMES = 7
#: The most names in a panel of several runs, where dashes tell them apart.
_MOST_NAMES_OF_SEVERAL = 4
_MOST_STRETCHES = 40
_LEAST_ITERATIONS_PER_SOURCE = 4


class Panel(NamedTuple):
    """One plot of a report. ``curves`` holds, for each run, its curves by name."""

    kind: str
    title: str
    names: Sequence[str]
    curves: Sequence[Mapping[str, Curve]]


def arrange(runs: Sequence[Run], every_score: bool) -> tuple[list[Panel], int]:
    """Return the panels for ``runs``, and how many scores got no panel."""
    panels = list(_split('loss', 'loss', [run.losses for run in runs]))
    metrics = _by_metric(runs)
    drawn = list(metrics)[:_MOST_ON_REQUEST] if every_score else _leading(list(metrics))
    for metric in drawn:
        title, names = _labelled(metrics[metric])
        curves = [
            {names[key]: curve for key, curve in run.scores.items() if key in names}
            for run in runs
        ]
        panels += _split('score', title, curves)
    shares = [_share_curves(run) for run in runs]
    if len(runs) > 1:
        panels += _split('share', 'share of samples', shares)
    elif shares[0]:
        panels.append(Panel('stack', 'share of samples', list(shares[0]), shares))
    panels += _split('rate', 'learning rate', [run.rates for run in runs])
    return panels, sum(
        len(metrics[metric]) for metric in metrics if metric not in drawn
    )


def unbroken_parts(
    kind: str, curves: Mapping[str, Curve], name: str
) -> list[np.ndarray]:
    """Return the parts of a curve, each as an array of iterations and values.

    A loss curve is split where its source was long not trained on.
    """
    if not curves.get(name):
        return []
    points = np.array(sorted(curves[name].items()), float).T
    if kind != 'loss':
        return [points]
    lines = np.unique([mark for curve in curves.values() for mark in curve])
    missed = np.diff(lines.searchsorted(points[0])) - 1
    rests = np.flatnonzero(missed > max(len(lines) / 20, 2))
    return np.split(points, rests + 1, axis=1)


def _split(
    kind: str, title: str, curves: Sequence[Mapping[str, Curve]]
) -> Iterator[Panel]:
    names = list(dict.fromkeys(name for of_run in curves for name in of_run))
    most = _MOST_NAMES if len(curves) == 1 else _MOST_NAMES_OF_SEVERAL
    for start in range(0, len(names), most):
        yield Panel(kind, title, names[start : start + most], curves)


def _by_metric(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Group the keys of the runs' scores by their last part."""
    metrics = defaultdict(list)
    for key in dict.fromkeys(key for run in runs for key in run.scores):
        metrics[key.rpartition('/')[2]].append(key)
    return metrics


def _leading(metrics: Sequence[str]) -> list[str]:
    """Return the first few metrics, less variants (``bbox_mAP_50`` of ``bbox_mAP``)."""
    variants = tuple(name + mark for name in metrics for mark in '_ ')
    plain = [name for name in metrics if not name.startswith(variants)]
    # mmdet lists a `NAME_precision` for each class first.
    return sorted(plain, key=lambda name: name.endswith('_precision'))[:_MOST_METRICS]


def _labelled(keys: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Return the keys' common end as a title, and the rest of each as its label."""
    backwards = zip(*(reversed(key.split('/')) for key in keys))
    common = [parts[0] for parts in takewhile(lambda p: len(set(p)) == 1, backwards)]
    title = '/'.join(reversed(common))
    alone = title if len(keys) == 1 and '/' in title else MAIN
    return title, {key: key.removesuffix(title)[:-1] or alone for key in keys}


def _share_curves(run: Run) -> dict[str, Curve]:
    """Return each source's share of samples. A value holds up to its iteration."""
    # In shorter stretches, the chance of the draws would hide the weights.
    shortest = _LEAST_ITERATIONS_PER_SOURCE * max(len(run.samples), 1)
    most = min(max(run.iterations // shortest, 1), _MOST_STRETCHES)
    edges, shares = run.shares(most)
    return {
        name: dict(zip(edges, [share[0], *share])) for name, share in shares.items()
    }
