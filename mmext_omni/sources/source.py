"""Defines the kinds of source. A source is frozen, with no position or process."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from mmengine.dataset import InfiniteSampler
from mmengine.dist import get_dist_info
from torch.utils.data import DataLoader

from ..compat.dataloader import RestartableDataLoader
from ..distributed.collectives import Ranks
from ..mixing import SourceShape


class PassKind(Enum):
    """How the epochs of a sampler relate to the passes of its source."""

    #: Each ``iter`` of the sampler is one pass.
    REGULAR = auto()
    #: The sampler's epochs follow each other, wherever the passes end.
    RUNS_ON = auto()
    #: The sampler is one of the two above, and its first epoch will tell which.
    UNTRIED = auto()


@dataclass(frozen=True, eq=False)
class Source:
    """A named supply of batches. This base is a ready loader, taken as it is."""

    name: str
    #: In the subclasses, a DataLoader that is never iterated, and only holds the
    #: dataset, the samplers and the settings.
    loader: Any
    seed: int
    ranks: Ranks = field(default_factory=get_dist_info)
    #: Where its batches are to arrive, if not on the CPU.
    device: str | torch.device | None = None
    #: The rows of all ranks, and the batches in a pass, once measured and if known.
    rows: int | None = None
    pass_length: int | None = None
    max_bad_samples: int = 0
    #: A factor for its loss.
    loss_weight: float = 1
    #: Gives samples the model's labels, if its dataset does not.
    labels: Callable[[object], Any] | None = None

    @property
    def dataset(self) -> Any:
        return getattr(self.loader, 'dataset', None)

    @property
    def batch_size(self) -> int | None:
        return getattr(self.loader, 'batch_size', None)

    @property
    def global_batch(self) -> int | None:
        if not self.batch_size:
            return self.batch_size
        return self.batch_size * self.ranks[1]

    @property
    def shape(self) -> SourceShape:
        return SourceShape(
            self.name, self.rows, self.pass_length, not isinstance(self, IndexedSource)
        )

    def with_seed(self, seed: int) -> Source:
        """Return this source under ``seed``, with new samplers if it can make any."""
        return replace(self, seed=seed)


@dataclass(frozen=True, eq=False)
class IterableSource(Source):
    """An iterable dataset, which picks its own rows, for workers of ours to load."""

    #: Seeds each sample. With ``None``, the global generators do.
    sample_seed: int | None = None
    #: Whether each worker and rank has random numbers of its own.
    shards_differ: bool = True
    #: The ranks among which ``worker_shard`` divides it.
    shards: Ranks = field(default_factory=get_dist_info)


@dataclass(frozen=True, eq=False)
class IndexedSource(Source):
    """A map-style dataset, whose every batch can be named by its rows."""

    #: Makes ``loader`` for a seed. A loader that the user made always stays the same.
    make_loader: Callable[[int], DataLoader] | None = None
    pass_kind: PassKind = PassKind.UNTRIED
    presharded: bool = False
    #: Whether a short batch is filled up with the first rows of its pass.
    fills_short_batches: bool = False
    #: ``len(dataset)`` on this rank, when it was measured.
    local_rows: int | None = None

    @property
    def batch_sampler(self) -> Any:
        return self.loader.batch_sampler

    @property
    def batch_size(self) -> int | None:
        return getattr(self.batch_sampler, 'batch_size', None)

    def with_seed(self, seed: int) -> IndexedSource:
        loader = self.make_loader(seed) if self.make_loader else self.loader
        return replace(self, seed=seed, loader=loader)


class SourceLoader(RestartableDataLoader):
    """A DataLoader that was made from a source, and can be parsed into one again."""

    source: Source


def row_sampler(batch_sampler: object) -> Any:
    """Return the sampler under ``batch_sampler``, or the argument if it has none."""
    return getattr(batch_sampler, 'sampler', batch_sampler)


def set_epoch(epoch: int, *targets: object) -> None:
    """Call ``set_epoch`` once on each of ``targets`` and its sampler, if it can."""
    parts = (part for target in targets for part in (target, row_sampler(target)))
    for part in {id(part): part for part in parts}.values():
        if hasattr(part, 'set_epoch'):
            part.set_epoch(epoch)


def clone_loader(source: Source) -> Any:
    """Return the loader of ``source`` with fresh samplers, or ``None`` if it cannot."""
    rebuilt = source.with_seed(source.seed).loader
    sampler = row_sampler(getattr(source.loader, 'batch_sampler', None))
    new_sampler = row_sampler(getattr(rebuilt, 'batch_sampler', None))
    attributes = getattr(sampler, '__dict__', {})
    if new_sampler is not sampler:  # built from the config, without what hooks set
        plain = {
            k: v for k, v in attributes.items() if isinstance(v, (int, float, str))
        }
        getattr(new_sampler, '__dict__', {}).update(plain)
        return rebuilt
    files = [value for value in attributes.values() if isinstance(value, io.IOBase)]
    shared = {id(part): part for part in (source.dataset, *files)}
    if type(sampler) is InfiniteSampler:  # holds a generator
        shared[id(sampler)] = InfiniteSampler(
            sampler.dataset, sampler.shuffle, sampler.seed
        )
    clone = copy.copy(source.loader)
    try:
        for key in vars(clone).keys() & {'sampler', 'batch_sampler'}:
            vars(clone)[key] = copy.deepcopy(getattr(clone, key), shared)
    except TypeError:  # it holds a running generator, or a lock
        return None
    return clone
