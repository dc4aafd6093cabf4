"""The plan: which rows of which sources each iteration trains on. Indices only."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import ConfigError, blame, check_count, check_keys
from ..mixing import Mix, RunShape, WeightedMix
from .indexed import IndexedSource
from .reader import Draw
from .source import Source


class Iteration(NamedTuple):
    """The draws of each step of one iteration, and the mix's memory after it."""

    steps: Sequence[Sequence[Draw]]
    memory: Any


class Plan:
    """Sources and a mix, with a cursor that follows what training has consumed.

    Args:
        sources: Main first.
        mix: Chooses among them.
        epoch_length: Overrides the mix's iterations per epoch.
    """

    def __init__(
        self, sources: Sequence[Source], mix: Mix, epoch_length: int | None
    ) -> None:
        self.sources = {source.name: source for source in sources}
        self.mix = mix
        if epoch_length is None:
            self.epoch_length = mix.epoch_length([source.shape for source in sources])
        else:
            self.epoch_length = check_count('epoch_length', epoch_length)
        for source in sources:
            self.check_fits(source)
        self.iteration = 0
        self.steps = 0
        self.memory: Any = None
        #: The shares that ``set_weights`` put in place of the mix's own.
        self.shares: list[float] | None = None

    @property
    def main(self) -> Source:
        return next(iter(self.sources.values()))

    def check_fits(self, source: Source) -> None:
        """Refuse a source that the mix cannot use."""
        if self.mix.combine == 'concat' and not isinstance(source, IndexedSource):
            raise ConfigError(
                f"source {source.name!r} collates its own batches, so combine='concat' "
                "cannot take its samples. Use 'tuple', 'dict' or 'sum'."
            )

    def require_epoch_length(self, needed_by: str) -> int:
        """The iterations per epoch, or an error that says what needs them."""
        if self.epoch_length is None:
            names = [n for n, source in self.sources.items() if not source.pass_length]
            raise ConfigError(
                f'{needed_by} needs the length of an epoch, but source '
                f'{", ".join(map(repr, names))} has no length. Set epoch_length in '
                'train_cfg.'
            )
        return self.epoch_length

    def bind(self, max_iters: int, seed: int, accumulation: int = 1) -> None:
        """Tell the mix about the run."""
        shapes = [source.shape for source in self.sources.values()]
        with blame(type(self.mix).__name__):
            self.mix.bind(
                RunShape(shapes, max_iters, self.epoch_length, seed, accumulation)
            )
        if self.shares is not None:
            self.set_shares(self.shares)

    @property
    def weighted_mix(self) -> WeightedMix:
        if not isinstance(self.mix, WeightedMix):
            raise ConfigError(
                f'set_weights needs a WeightedMix, but the mix is a '
                f"{type(self.mix).__name__}. Set mix=dict(type='WeightedMix')."
            )
        return self.mix

    def set_shares(self, shares: list[float]) -> None:
        """Draw by ``shares`` from the cursor on."""
        self.weighted_mix.set_shares(shares)
        self.shares = shares

    def upcoming(self, stop: int) -> Iterator[Iteration]:
        """The iterations from the cursor to ``stop``. Reading does not move it."""
        draws = {name: source.upcoming() for name, source in self.sources.items()}
        memory = self.memory
        for iteration in range(self.iteration, stop):
            names, memory = self.mix.choose(iteration, memory)
            if not names or any(name not in draws for name in names):
                with blame(f'{type(self.mix).__name__} at iteration {iteration}'):
                    check_keys('source', names or [None], draws)
            batches = [next(draws[name]) for name in names]
            joint = self.mix.combine is not None
            yield Iteration(
                [batches] if joint else [(draw,) for draw in batches], memory
            )

    def finish(self, iteration: Iteration) -> None:
        """Move the cursor past ``iteration``, whose sources have all been consumed."""
        self.iteration += 1
        self.steps += len(iteration.steps)
        self.memory = iteration.memory
