"""The base of the samplers, with their ranks, seed, epoch and seeking."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized

from mmengine.dist import get_dist_info, sync_random_seed
from torch.utils.data import Sampler

from ..distributed.collectives import across_ranks
from ..utils.errors import ConfigError
from ..utils.hashing import derive_key


class SeekableSampler(Sampler, ABC):
    """A sampler whose order is a function of its seed, epoch and position.

    Args:
        dataset: The dataset to sample.
        seed: The same on every rank. By default the ranks agree on a random one.
        presharded: Each rank's dataset already holds only its own part.
        dist: ``False`` ignores the process group.
    """

    def __init__(
        self, dataset: Sized, seed: int | None, presharded: bool, dist: bool
    ) -> None:
        self.dataset = dataset
        self.seed = sync_random_seed() if seed is None else seed
        self.epoch = 0
        self.presharded = presharded
        ranks: tuple[int, int] = get_dist_info() if dist else (0, 1)
        self.rank, self.world_size = ranks
        # This rank's place among those that share its dataset.
        self._shard, self._shards = (0, 1) if presharded else ranks
        self._rows = self._most_rows = len(dataset)
        if presharded and self.world_size > 1:
            self._most_rows = across_ranks(self._rows, 'max')
        if self._most_rows == 0:
            self._refuse_empty()

    def _refuse_empty(self) -> None:
        raise ConfigError(
            f'{type(self).__name__} got an empty dataset on rank {self.rank}. Check '
            'its paths and filters.'
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the pass that the next iteration gives."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        return self.iter_from(0)

    def iter_from(self, start: int) -> Iterator[int]:
        """Iterate over this rank's rows from ``start``, making no earlier ones."""
        if self._rows == 0 and len(self):  # only evaluation can do with an empty part
            self._refuse_empty()
        return self._iterate(self.epoch, start)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _iterate(self, epoch: int, start: int) -> Iterator[int]: ...

    def _key(self, *parts: int | str) -> int:
        return derive_key(self.seed, self.rank if self.presharded else 0, *parts)
