"""Builds a DataLoader from a few plain arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from mmengine.dist import get_dist_info, sync_random_seed
from torch.utils.data import DataLoader, IterableDataset

from ..compat.dataloader import copy_loader
from ..compat.easycv import is_split_by_rank
from ..samplers import MPerClassSampler, OmniSampler
from ..sources.parse import ALONE, parse_source, refuse_any
from ..sources.source import (
    IndexedSource,
    IterableSource,
    Source,
    SourceLoader,
    row_sampler,
    set_epoch,
)
from ..toolboxes.common.datasets import build_dataset
from ..utils.errors import check_count
from .passes import PassLoader


def build_dataloader(
    dataset: object,
    batch_size: int | None,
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
        batch_size: Rows in a batch, for each GPU. ``None`` for an iterable dataset
            that yields whole batches.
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
    num_gpus = check_count('num_gpus', num_gpus)
    scale = 1 if dist else num_gpus
    collate_fn = options.get('collate_fn')
    if batch_size is not None or not isinstance(dataset, IterableDataset):
        batch_size = check_count('batch_size', batch_size) * scale
        collate_fn = collate_fn or getattr(dataset, 'collate_fn', None)
    cfg = dict(
        options,
        dataset=dataset,
        batch_size=batch_size,
        num_workers=check_count('num_workers', num_workers, minimum=0) * scale,
        collate_fn=collate_fn,
        worker_init_fn=options.get('worker_init_fn'),
        max_bad_samples=max_bad_samples,
    )
    for unused in ('generator', 'in_order'):  # the seed decides the order
        cfg.pop(unused, None)
    ordering = dict(shuffle=shuffle, replace=replace, m_per_class=m_per_class)
    given_seed = seed
    ranks = get_dist_info() if dist else (0, 1)
    if isinstance(dataset, IterableDataset):
        refuse_any(ordering, ordering, 'an iterable dataset')
    else:
        cfg.update(_samplers(cfg, dict(ordering, presharded=presharded), dist))
        if seed is None:
            seed = sync_random_seed() if dist else int(torch.randint(2**31, ()))

    source = parse_source('main', cfg, ALONE, seed or 0)
    if isinstance(source, IterableSource):
        source = dataclasses.replace(source, sample_seed=given_seed, shards=ranks)
    elif isinstance(source, IndexedSource) and given_seed is not None:
        # Its samplers are never rebuilt, so a run's seed cannot replace this seed.
        source = dataclasses.replace(source, make_loader=None)
    return Loader(dataclasses.replace(source, ranks=ranks, device=device))


def _samplers(
    cfg: Mapping[str, Any], ordering: Mapping[str, Any], dist: bool
) -> dict[str, Any]:
    """Return the ``sampler`` and ``batch_sampler`` entries of the dataloader dict."""
    keys = ('sampler', 'batch_sampler')
    custom = {key: cfg[key] for key in keys if cfg.get(key) is not None}
    for key in custom:
        refuse_any(ordering, ordering, f'your own {key}')
    if custom:
        return {'sampler': None, **{key: _uncopied(custom[key]) for key in custom}}

    dataset = cfg['dataset']
    shuffle, replace, m_per_class, presharded = ordering.values()
    if m_per_class is None:
        m_per_class = getattr(dataset, 'm_per_class', None)
    if presharded is None:
        presharded = is_split_by_rank(dataset)
    common = dict(shuffle=shuffle is None or shuffle, presharded=presharded, dist=dist)
    if not m_per_class:
        return dict(sampler=dict(common, type=OmniSampler, replace=replace))
    refuse_any(ordering, ['replace'], f'm_per_class={m_per_class}')
    sizes = dict(m_per_class=m_per_class, batch_size=cfg['batch_size'])
    return dict(sampler=dict(common, type=MPerClassSampler, **sizes))


def _uncopied(sampler: object) -> object:
    """Hide a built sampler behind a function, from mmengine's deep copy of configs."""
    return sampler if isinstance(sampler, Mapping) else dict(type=lambda **_: sampler)


class Loader(SourceLoader):
    """Looks like any DataLoader, but each ``iter`` is a pass of ``source``.

    The pass is the sampler's ``epoch``, if it has one. A finished pass moves it on by
    one, so that order and augmentation change even where nobody calls ``set_epoch``.
    """

    def __init__(self, source: Source) -> None:
        vars(self).update(vars(source.loader))
        self.source = source
        self.seed, self.device = source.seed, source.device
        self.epoch = 0
        self._passes = PassLoader()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass."""
        self.epoch = epoch
        set_epoch(epoch, row_sampler(self.batch_sampler))

    def restart_workers(self) -> None:
        self._passes.close()

    def __iter__(self) -> Iterator[object]:  # type: ignore[override]
        pass_index = self._pass_index()
        # A copy, since a reference to this loader would keep its workers alive after it
        # is dropped.
        parts = copy_loader(self)
        source = dataclasses.replace(self.source, loader=parts, device=self.device)
        yield from self._passes.read(source, pass_index)
        if self._pass_index() == pass_index:
            self.set_epoch(pass_index + 1)

    def _pass_index(self) -> int:
        return getattr(row_sampler(self.batch_sampler), 'epoch', self.epoch)
