"""Gives a WebDataset the ``set_epoch`` that it lacks.

Its seeded stages either shuffle alike in every pass, or count the passes in a worker,
which forgets the count when it ends.
"""

from __future__ import annotations

from collections.abc import Iterator
from random import Random
from typing import Any

from torch.utils.data import DataLoader

from .ancestry import is_a

#: Room for the times that a pipeline repeats itself within one pass.
_EPOCHS_IN_A_PASS = 2**20


def seeded_stages(pipeline: Any) -> Iterator[Any]:
    """Yield the stages of a WebDataset, or of a loader of one, that have a seed."""
    if isinstance(pipeline, DataLoader):
        yield from seeded_stages(pipeline.dataset)
    elif is_a(pipeline, 'webdataset.DataPipeline'):
        for stage in pipeline.pipeline:
            yield from seeded_stages(stage)
    elif is_a(pipeline, 'webdataset.RoundRobin', 'webdataset.RandomMix'):
        for part in pipeline.datasets:
            yield from seeded_stages(part)
    elif _counts_epochs(pipeline) or _is_seeded(_settings(pipeline)):
        yield pipeline


def set_epoch_of_stages(pipeline: object, epoch: int) -> None:
    """Make a WebDataset's order that of pass ``epoch``. The first stays as it is."""
    for stage in seeded_stages(pipeline):
        if _counts_epochs(stage):
            stage.epoch = epoch * _EPOCHS_IN_A_PASS - 1  # which it raises as it starts
        elif generator := _settings(stage).get('rng'):
            state = vars(stage).setdefault('_first_state', generator.getstate())
            generator.setstate(state)
            if epoch:
                generator.seed(f'{generator.random()} {epoch}')
        else:
            first = vars(stage).setdefault('_first_seed', _settings(stage)['seed'])
            _settings(stage)['seed'] = f'{first} {epoch}' if epoch else first


def _counts_epochs(stage: object) -> bool:
    return is_a(stage, 'webdataset.detshuffle', 'webdataset.ResampledShards')


def _is_seeded(settings: dict[str, Any]) -> bool:
    return settings.get('seed') is not None or type(settings.get('rng')) is Random


def _settings(stage: Any) -> dict[str, Any]:
    if is_a(stage, 'webdataset.FilterFunction') and stage.f.__name__ == '_shuffle':
        return stage.kw
    return vars(stage) if is_a(stage, 'webdataset.SimpleShardList') else {}
