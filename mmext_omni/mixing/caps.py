"""Lowers the shares of sources that would repeat too often."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..errors import ConfigError, blame, check_keys, check_positive
from .base import RunShape


def cap_shares(
    shares: np.ndarray, max_passes: float | Mapping[str, float], run: RunShape
) -> np.ndarray:
    """Keep each source within ``max_passes``; the others fill the gap in proportion."""
    limits = _share_limits(max_passes, run)
    room = limits[shares > 0].sum()
    if room < 1 - 1e-9:
        raise ConfigError(
            f'max_passes={max_passes!r} allows {room * run.max_iters:.0f} iterations, '
            f'but the run has {run.max_iters}. Multiply it by at least '
            f'{np.ceil(100 / room) / 100:g}, or shorten the run.'
        )
    capped = np.zeros(len(shares), dtype=bool)
    result = shares
    while (over := ~capped & (result > limits)).any():
        capped |= over
        free = shares[~capped].sum()
        scale = (1 - limits[capped].sum()) / free if free else 0
        result = np.where(capped, limits, shares * scale)
    return result / result.sum()


def _share_limits(max_passes: float | Mapping[str, float], run: RunShape) -> np.ndarray:
    if not isinstance(max_passes, Mapping):
        max_passes = dict.fromkeys(run.names, max_passes)
    with blame('max_passes'):
        check_keys('source', max_passes, run.names)
    limits = np.full(len(run.sources), np.inf)
    for index, source in enumerate(run.sources):
        if source.name not in max_passes:
            continue
        key = f'max_passes of source {source.name!r}'
        passes = check_positive(key, max_passes[source.name])
        if source.pass_length is None:
            raise ConfigError(
                f'{key} cannot hold, since it has no length. Give max_passes as a '
                'dict that leaves it out.'
            )
        limits[index] = passes * source.pass_length / run.max_iters
    return limits
