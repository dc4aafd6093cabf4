"""The views that hooks see as the Runner's loaders and samplers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..compat.dataloader import RestartableDataLoader, copy_loader
from ..sources.source import (
    IndexedSource,
    IterableSource,
    Source,
    clone_loader,
    set_epoch,
)
from ..utils.errors import ConfigError
from .passes import PassLoader
from .source_key import tag_batch
from .train_loader import TrainLoader


class LoaderView:
    """Shows the attributes of the loader of ``source``, which may be of any class."""

    source: Source

    @property
    def dataset(self) -> Any:
        return self.source.dataset

    def __getattr__(self, name: str) -> Any:
        if not vars(self):  # asked while being copied
            raise AttributeError(name)
        return getattr(self.source.loader, name)


class MainView(LoaderView, RestartableDataLoader):  # type: ignore[override]
    """Main's loader, as long as an epoch. Nothing done to it moves the plan."""

    def __init__(self, train_loader: TrainLoader, length: int) -> None:
        # DataLoader's own attributes stay unset, so that main's show through.
        self._loader = train_loader
        self._length = length

    @property
    def source(self) -> Source:  # type: ignore[override]
        return self._loader.main

    @property
    def batch_size(self) -> int | None:  # type: ignore[override]
        return self.source.batch_size

    @property
    def sampler(self) -> _SamplerView:  # type: ignore[override]
        return _SamplerView(self.source, 'sampler')

    @property
    def batch_sampler(self) -> _SamplerView:  # type: ignore[override]
        return _SamplerView(self.source, 'batch_sampler')

    def restart_workers(self) -> None:
        self._loader.restart_workers()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[object]:  # type: ignore[override]
        key, name = self._loader.source_key, self.source.name
        for batch in itertools.islice(self._passes_aside(), self._length):
            yield batch if key is None else tag_batch(batch, key, name)

    def _passes_aside(self) -> Iterator[object]:
        """Yield main's current pass again and again, without moving the plan."""
        pass_index = self._loader.plan.cursor.positions[self.source.name].passes
        while True:
            source = self.source
            is_empty = True
            batches = source.loader
            if isinstance(source, (IndexedSource, IterableSource)):
                parts = copy_loader(_cloned_loader(source), persistent_workers=False)
                set_epoch(pass_index, parts.batch_sampler)
                batches = PassLoader().read(replace(source, loader=parts), pass_index)
            for batch in batches:
                is_empty = False
                yield batch
            if is_empty:
                return


def _cloned_loader(source: Source) -> Any:
    if (clone := clone_loader(source)) is None:
        raise ConfigError(
            'a hook iterates over train_dataloader, whose sampler cannot be copied, '
            'and that would move training. Give train_dataloader as a dict.'
        )
    return clone


class _SamplerView:
    """A sampler that hooks may read and change, but whose epoch is the plan's.

    Args:
        source: The main source.
        path: The attributes that lead from its loader to the sampler.
    """

    def __init__(self, source: Source, *path: str) -> None:
        vars(self).update(_source=source, _path=path)

    def _find(self, loader: object) -> Any:
        for name in self._path:
            loader = getattr(loader, name, None)
        return loader

    @property
    def _sampler(self) -> Any:
        return self._find(self._source.loader)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        """Do nothing, since each source counts its own passes."""

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._find(_cloned_loader(self._source)))

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._sampler, name)
        if name == 'sampler':
            return _SamplerView(self._source, *self._path, name)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._sampler, name, value)
