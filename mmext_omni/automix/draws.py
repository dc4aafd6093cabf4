"""Draws the probes that ``AutoMix`` measures, without taking rows from training."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace

from ..planning.order import Draw, SamplerOrder
from ..sources.source import IndexedSource
from ..utils.errors import ConfigError, describe_error
from ..utils.hashing import derive_key


def probe_draws(source: IndexedSource, skip: int) -> Iterator[Draw]:
    """Yield the probes of a source after the first ``skip``, from another sampler."""
    order = SamplerOrder(_with_own_sampler(source))
    # Passes below 0, so that a row is never augmented as it is in training.
    draws = order.passes(*divmod(skip, source.pass_length or 1))
    return (draw._replace(pass_index=-1 - draw.pass_index) for draw in draws)


def _with_own_sampler(source: IndexedSource) -> IndexedSource:
    clone = source.with_seed(derive_key(source.seed, 'probes') >> 33)
    if clone.loader is not source.loader:
        return clone
    try:
        same_rows = {id(source.dataset): source.dataset}
        return replace(clone, loader=copy.deepcopy(source.loader, same_rows))
    except Exception as error:
        raise ConfigError(
            f'AutoMix needs a second sampler for source {source.name!r}, and cannot '
            f'copy that of its DataLoader ({describe_error(error)}). Give the source '
            'as a dataloader dict.'
        ) from error
