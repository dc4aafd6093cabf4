"""How far training has come in the plan, as plain values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..mixing.base import Memory
from ..sources.source import Source


class Position(NamedTuple):
    """How much of a source has been consumed, by all ranks together."""

    passes: int = 0
    #: The batches of the current pass.
    batches: int = 0
    #: The samples of all passes.
    samples: int = 0

    @classmethod
    def after_batches(cls, count: int, source: Source) -> Position:
        """Return where ``count`` batches of a stock loop have left ``source``."""
        length = source.pass_length
        passes, batches = divmod(count, length) if length else (0, count)
        per_batch = source.global_batch or 0
        per_pass = min(source.rows or 0, per_batch * (source.pass_length or 0))
        return cls(passes, batches, passes * per_pass + batches * per_batch)

    def after(self, samples: int) -> Position:
        """Return the position one batch of ``samples`` further, in the same pass."""
        return Position(self.passes, self.batches + 1, self.samples + samples)

    def on_new_pass(self) -> Position:
        """Return the start of the next pass, unless no batch of this pass is used."""
        return Position(self.passes + 1, 0, self.samples) if self.batches else self

    def in_passes(self, pass_length: int | None) -> float:
        """Return the passes consumed; whole passes only, if their length is unknown."""
        part = self.batches / pass_length if pass_length else 0
        return self.passes + min(part, 1.0)


@dataclass
class Cursor:
    """What the committed iterations have consumed."""

    positions: dict[str, Position]
    iteration: int = 0
    steps: int = 0
    memory: Memory = None
    #: The shares that ``set_weights`` put in place of the mix's own.
    shares: list[float] | None = None
