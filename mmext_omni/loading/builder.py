"""Builds a DataLoader from a few plain arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.dist import sync_random_seed
from mmengine.registry import DATA_SAMPLERS, DATASETS, FUNCTIONS
from torch.utils.data import DataLoader, IterableDataset

from ..errors import ConfigError, check_count
from ..samplers import MPerClassSampler, OmniSampler
from .loader import SeededDataLoader, StreamDataLoader


def build_dataloader(
    dataset: Any,
    batch_size: int,
    num_workers: int = 0,
    *,
    shuffle: bool | None = None,
    replace: bool = False,
    m_per_class: int | None = None,
    presharded: bool | None = None,
    seed: int | None = None,
    dist: bool = True,
    num_gpus: int = 1,
    device: str | torch.device | None = None,
    max_bad_samples: int = 0,
    **options: Any,
) -> DataLoader:
    """Build a distributed, repeatable DataLoader that any mmengine loop accepts.

    Args:
        dataset: A dataset, or its config.
        batch_size: Rows in a batch, for each GPU.
        num_workers: Worker processes, for each GPU.
        shuffle: Defaults to ``True``. An iterable dataset orders itself.
        replace: Draw rows with replacement.
        m_per_class: Use ``MPerClassSampler``. Defaults to the dataset's attribute of
            that name; 0 switches that off.
        presharded: Each rank's dataset already holds only its own part. Defaults to
            the dataset's ``split_huge_listfile_byrank``.
        seed: Fixes order and augmentation. The same on every rank.
        dist: ``False`` ignores the process group.
        num_gpus: With ``dist=False``, multiplies the batch size and the workers.
        device: Deliver batches there, as ``DevicePrefetcher`` does.
        max_bad_samples: How many distinct failing rows may be swapped for others.
        **options: Other DataLoader arguments. ``collate_fn`` defaults to the
            dataset's own, or else to mmengine's ``pseudo_collate``.

    >>> list(build_dataloader(range(5), batch_size=2, shuffle=False))
    [[0, 1], [2, 3], [4]]
    """
    dataset = build_dataset(dataset)
    scale = check_count('num_gpus', num_gpus)
    scale = 1 if dist else scale
    batch_size = check_count('batch_size', batch_size) * scale
    collate_fn = options.pop('collate_fn', None) or getattr(dataset, 'collate_fn', None)
    options.update(
        num_workers=check_count('num_workers', num_workers, minimum=0) * scale,
        collate_fn=build_function(collate_fn or pseudo_collate),
        worker_init_fn=build_function(options.get('worker_init_fn')),
        dist=dist,
        device=device,
    )
    ordering = dict(shuffle=shuffle, replace=replace, m_per_class=m_per_class)

    if isinstance(dataset, IterableDataset):
        _refuse_any(
            dict(ordering, max_bad_samples=max_bad_samples), 'an iterable dataset'
        )
        return StreamDataLoader(dataset, batch_size=batch_size, seed=seed, **options)

    def build(seed: int) -> SeededDataLoader:
        own = dict(options)
        for key in ('sampler', 'batch_sampler'):
            if own.get(key) is not None:
                _refuse_any(dict(ordering, presharded=presharded), f'your own {key}')
        if isinstance(own.get('sampler'), Mapping):
            defaults = dict(dataset=dataset, seed=seed)
            own['sampler'] = DATA_SAMPLERS.build(own['sampler'], default_args=defaults)
        if own.get('batch_sampler') is None:
            own['batch_size'] = batch_size
            if own.get('sampler') is None:
                own['sampler'] = _pick_sampler(
                    dataset,
                    batch_size,
                    shuffle,
                    replace,
                    m_per_class,
                    presharded,
                    seed,
                    dist,
                )
        return SeededDataLoader(
            dataset, seed=seed, max_bad_samples=max_bad_samples, **own
        )

    if seed is not None:
        return build(seed)
    loader = build(sync_random_seed() if dist else int(torch.randint(2**31, ())))
    loader.reseed = build
    return loader


def _pick_sampler(
    dataset: Any,
    batch_size: int,
    shuffle: bool | None,
    replace: bool,
    m_per_class: int | None,
    presharded: bool | None,
    seed: int,
    dist: bool,
) -> OmniSampler | MPerClassSampler:
    if m_per_class is None:
        m_per_class = getattr(dataset, 'm_per_class', None)
    if presharded is None:
        presharded = getattr(dataset, 'split_huge_listfile_byrank', False)
    common: dict[str, Any] = dict(
        shuffle=shuffle is None or shuffle, presharded=presharded, seed=seed, dist=dist
    )
    if not m_per_class:
        return OmniSampler(dataset, replace=replace, **common)
    _refuse_any(dict(replace=replace), f'm_per_class={m_per_class}')
    return MPerClassSampler(dataset, m_per_class, batch_size, **common)


def _refuse_any(settings: Mapping[str, Any], reason: str) -> None:
    for key, value in settings.items():
        if value:
            raise ConfigError(
                f'{key}={value!r} has no effect with {reason}. Remove it.'
            )


def build_dataset(dataset: Any) -> Any:
    """The dataset of a config, fully initialised. An object is returned as it is."""
    if isinstance(dataset, Mapping) and 'type' in dataset:
        dataset = DATASETS.build(dataset)
        if hasattr(dataset, 'full_init'):
            dataset.full_init()
    return dataset


def build_function(function: Any) -> Any:
    """The partial function that ``dict(type=..., **arguments)`` stands for."""
    if not isinstance(function, Mapping):
        return function
    arguments = {key: value for key, value in function.items() if key != '_scope_'}
    name = arguments.pop('type', None)
    found: Callable[..., Any] | None = (
        FUNCTIONS.get(name) if isinstance(name, str) else name
    )
    if not callable(found):
        raise ConfigError(
            f'found no function {name!r}. Register it in FUNCTIONS, or give its '
            'dotted path.'
        )
    return partial(found, **arguments)
