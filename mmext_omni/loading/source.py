"""What every kind of source has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mmengine.dist import get_dist_info

from ..hashing import derive_key
from ..mixing import SourceShape
from .bad_rows import BadRows
from .reader import Draw


@dataclass
class Position:
    """How much of a source has been consumed, by all ranks together."""

    passes: int = 0
    #: Within the current pass.
    batches: int = 0
    samples: int = 0

    def begin_new_pass(self) -> None:
        """Give up the rest of the current pass, if it has begun."""
        if self.batches:
            self.passes, self.batches = self.passes + 1, 0


class Source(ABC):
    """A named supply of batches, and the position of training in it."""

    #: The loader that the config describes. Its own workers may never start.
    loader: Any
    rows: int | None
    batch_size: int | None
    pass_length: int | None

    def __init__(self, name: str, is_main: bool, max_bad_samples: int = 0) -> None:
        self.name = name
        self.is_main = is_main
        self.ranks: tuple[int, int] = get_dist_info()
        self.position = Position()
        self.bad_rows = BadRows(max_bad_samples)

    @property
    def dataset(self) -> Any:
        return getattr(self.loader, 'dataset', None)

    @property
    def shape(self) -> SourceShape:
        return SourceShape(self.name, self.rows, self.pass_length)

    @property
    def global_batch(self) -> int | None:
        return self.batch_size and self.batch_size * self.ranks[1]

    @property
    def passes(self) -> float:
        """The passes consumed; whole ones only, if their length is unknown."""
        part = self.position.batches / self.pass_length if self.pass_length else 0
        return self.position.passes + min(part, 1.0)

    def seed_for(self, run_seed: int) -> int:
        """This source's seed, which no other source affects."""
        # 31 bits, since samplers add the epoch and hand it to NumPy.
        return run_seed if self.is_main else derive_key(run_seed, self.name) >> 33

    @abstractmethod
    def start(self, run_seed: int) -> None:
        """Get ready to go on from ``position``."""

    @abstractmethod
    def upcoming(self) -> Iterator[Draw]:
        """The draws after ``position``. Reading them does not move it."""

    @abstractmethod
    def consume(self, batch: Any) -> Any:
        """Move past one draw, and return its batch, given the pool's answer to it."""

    @abstractmethod
    def side_batches(self) -> Iterator[Any]:
        """One pass of batches for a hook, apart from those of training."""

    @abstractmethod
    def restart(self) -> None:
        """Take note that the dataset may have changed."""

    @abstractmethod
    def close(self) -> None:
        """End any workers of its own."""
