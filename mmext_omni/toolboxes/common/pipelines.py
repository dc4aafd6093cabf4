"""Walks the toolboxes' pipelines, and finds their caches and their target steps."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...compat.ancestry import is_a, is_stock
from ...utils.errors import ConfigError
from .datasets import wrapped_datasets

#: The attributes, besides ``pipeline``, that say how a ``MultiImageMixDataset``
#: transforms a sample.
SWITCHES = ('_skip_type_keys', 'pipeline_types')
_LOADS_LABELS = re.compile(r'Load\w*Annotations?')


def steps_of(pipeline: object) -> list[Any]:
    """Return the transforms of a ``Compose``, or of a plain list."""
    steps = getattr(pipeline, 'transforms', pipeline)
    return list(steps) if isinstance(steps, (list, tuple)) else []


def transforms_of(dataset: object) -> Iterator[Any]:
    """Yield every transform that a sample goes through, nested ones too, in order."""

    def walk(pipeline: object) -> Iterator[Any]:
        for step in steps_of(pipeline):
            yield step
            for inner in _pipelines_in(step):
                yield from walk(inner)

    for part in wrapped_datasets(dataset):
        yield from transforms_of(part)
    yield from walk(getattr(dataset, 'pipeline', None))


def _pipelines_in(step: object) -> Iterator[object]:
    """Yield the pipelines inside a transform, such as its branches."""
    yield getattr(step, 'transforms', None)
    for name, value in getattr(step, '__dict__', {}).items():
        for part in value.values() if isinstance(value, dict) else [value]:
            if name != 'transforms' and is_a(part, 'mmengine.Compose', 'mmcv.Compose'):
                yield part


def caches_samples(transform: object) -> bool:
    """Return whether a transform keeps earlier samples, as ``CachedMosaic`` does."""
    is_on = getattr(transform, 'use_cached', True)  # mmyolo's have a switch
    return hasattr(transform, 'results_cache') and is_on


def loads_annotations_late(dataset: object) -> bool:
    """Return whether a dataset's labels stay as they are while its images are resized.

    That is how the toolboxes' test pipelines keep the truth at its own size.
    """
    names = [type(step).__name__ for step in transforms_of(dataset)]
    before = itertools.takewhile(lambda name: not _LOADS_LABELS.fullmatch(name), names)
    is_resized = any('Resize' in name for name in before)
    return is_resized and any(map(_LOADS_LABELS.fullmatch, names))


def augments_at_test_time(pipeline: object) -> bool:
    """Return whether a pipeline's config gives each sample in several forms."""
    steps = (step for step in steps_of(pipeline) if isinstance(step, Mapping))
    return any('TestTimeAug' in str(step.get('type')) for step in steps)


def find_target_step(name: str, steps: Sequence[Any], last: str) -> int | None:
    """Return the index of the step that makes the targets, or refuse the pipeline.

    Return ``None`` if there is no such step, but a user's transform may make them.
    """
    for place, step in enumerate(steps):
        kinds = (kind.__name__ for kind in type(step).__mro__)
        if any(re.fullmatch(rf'{name}|Load\w*Annotations?', kind) for kind in kinds):
            return place
    if all(is_stock(type(step)) for step in steps):
        raise ConfigError(
            f'compute_loss needs targets, but its pipeline has no {name}. Add that of '
            f'the training pipeline before {last}, or remove compute_loss.'
        )
    return None
