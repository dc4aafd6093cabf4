"""The DataLoader that ``build_dataloader`` returns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..compat.dataloader import parts_of
from ..sources.source import Source, SourceLoader, row_sampler, set_epoch
from .passes import Passes


class Loader(SourceLoader):
    """Looks like any DataLoader, but each ``iter`` is a pass of ``source``.

    The pass is the sampler's ``epoch``, if it has one. A finished pass moves it on by
    one, so that order and augmentation change even where nobody calls ``set_epoch``.
    """

    def __init__(self, source: Source) -> None:
        vars(self).update(vars(source.loader))
        self.source = source
        self.seed, self.device, self.epoch = source.seed, source.device, 0
        self._passes = Passes()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass."""
        self.epoch = epoch
        set_epoch(epoch, row_sampler(self.batch_sampler))

    def restart_workers(self) -> None:
        self._passes.close()

    def __iter__(self) -> Iterator[object]:  # type: ignore[override]
        pass_index = self._pass_index()
        # A twin, since a hold on this loader would keep a dropped one's workers alive.
        source = replace(self.source, loader=parts_of(self), device=self.device)
        yield from self._passes.read(source, pass_index)
        if self._pass_index() == pass_index:
            self.set_epoch(pass_index + 1)

    def _pass_index(self) -> int:
        return getattr(row_sampler(self.batch_sampler), 'epoch', self.epoch)
