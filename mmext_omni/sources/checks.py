"""Refuses settings and samplers that would train on the wrong rows."""

from __future__ import annotations

from collections.abc import Iterable, Sized

from ..errors import ConfigError
from ..ranks import across_ranks
from ..samplers import MPerClassSampler
from ..settings import Settings
from ..toolboxes.common.datasets import why_empty


def refuse_any(settings: Settings, keys: Iterable[str], reason: str) -> None:
    """Refuse the first of ``keys`` that is switched on."""
    for key in keys:
        if settings.get(key):
            raise ConfigError(
                f'{key}={settings[key]!r} has no effect with {reason}. Remove it.'
            )


def check_not_empty(dataset: Sized) -> None:
    """Refuse, on every rank, a dataset that is empty on any."""
    if across_ranks(len(dataset), 'min') == 0:
        where = ' on some rank' if across_ranks(len(dataset), 'max') else ''
        raise ConfigError(f'its dataset is empty{where}. {why_empty(dataset)}')


def check_sampler(sampler: object, presharded: bool, batch_size: int | None) -> None:
    """Refuse a sampler that does not fit its dataset or its loader."""
    splits = getattr(sampler, 'world_size', getattr(sampler, 'num_replicas', 1)) > 1
    if presharded and splits and not getattr(sampler, 'presharded', False):
        raise ConfigError(
            f'each rank holds its own part, which {type(sampler).__name__} would '
            "split again. Use sampler=dict(type='OmniSampler', presharded=True)."
        )
    if not isinstance(sampler, MPerClassSampler):
        return
    if sampler.batch_size not in (None, batch_size):
        raise ConfigError(
            f'its batch_size is {batch_size}, but that of its MPerClassSampler is '
            f'{sampler.batch_size}. Make them equal.'
        )
