"""What hooks see as ``runner.train_dataloader``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..compat.dataloader import RestartableDataLoader
from .feed import Feed
from .order import copy_sampler
from .tagging import tag_batch


class MainView(RestartableDataLoader):
    """Main's loader, as long as an epoch. Nothing done to it moves the plan."""

    def __init__(self, feed: Feed, length: int) -> None:
        # DataLoader's own attributes stay unset, so that main's show through.
        self._feed = feed
        self._length = length

    def __getattr__(self, name: str) -> Any:
        if name == '_feed':  # asked while being copied
            raise AttributeError(name)
        main = self._feed.main
        if name in ('dataset', 'batch_size'):
            return getattr(main, name)
        if name in ('sampler', 'batch_sampler'):
            return _SamplerView(getattr(main.loader, name, None), main.dataset)
        if name in self._feed.options:
            return self._feed.options[name]
        return getattr(main.loader, name)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        main, key = self._feed.main, self._feed.source_key
        remaining = self._length
        while remaining:
            before = remaining
            for batch in main.side_batches():
                yield batch if key is None else tag_batch(batch, key, main.name)
                if (remaining := remaining - 1) == 0:
                    return
            if remaining == before:
                return

    def restart_workers(self) -> None:
        self._feed.restart_workers()


class _SamplerView:
    """A sampler that hooks may read and change, but whose epoch is the plan's."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        vars(self).update(_sampler=sampler, _dataset=dataset)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        """Each source counts its own passes."""

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(copy_sampler(self._sampler, self._dataset))

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._sampler, name)
        return _SamplerView(value, self._dataset) if name == 'sampler' else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)
