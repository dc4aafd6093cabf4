"""The plan: which rows of which sources each iteration trains on. Indices only."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..mixing import Mix, RatioMix, RunShape, WeightedMix
from ..mixing.base import Memory
from ..mixing.combine import combination_of
from ..sources.source import IndexedSource, Source
from ..sources.train_sources import seed_beside_main
from ..utils.errors import ConfigError, check_count, check_keys, error_context
from ..utils.hashing import derive_key
from .cursor import Cursor, Position
from .order import Draw, SamplerOrder


class Iteration(NamedTuple):
    """The draws of each step of one iteration, and the mix's memory after it."""

    steps: Sequence[Sequence[Draw]]
    memory: Memory
    #: The draws that the mix wants loaded after the steps, and not trained on.
    extra_draws: Sequence[Draw] = ()


class Plan:
    """Sources and a mix. ``read`` changes nothing, and ``commit`` moves the cursor.

    Args:
        sources: The sources, main first.
        mix: Chooses among the sources.
        epoch_length: Overrides the mix's iterations per epoch.
    """

    def __init__(
        self, sources: Sequence[Source], mix: Mix, epoch_length: int | None = None
    ) -> None:
        self.sources = {source.name: source for source in sources}
        self.mix = mix
        if epoch_length is None:
            self.epoch_length = mix.epoch_length([source.shape for source in sources])
        else:
            self.epoch_length = check_count('epoch_length', epoch_length)
        self.cursor = Cursor(dict.fromkeys(self.sources, Position()))
        # Each source's draws from the cursor on. Those read ahead stay here, so
        # planning again replays no sampler.
        self._draws: dict[str, Iterator[Draw]] = {}
        self._extra_draws: Iterator[Sequence[Draw]] | None = None

    @property
    def main(self) -> Source:
        return next(iter(self.sources.values()))

    @property
    def worker_seed(self) -> int:
        """The seed from which workers that start now get their base seeds."""
        return derive_key(self.main.seed, self.main.ranks[0], self.cursor.iteration)

    @property
    def weighted_mix(self) -> WeightedMix:
        if not isinstance(self.mix, WeightedMix):
            raise ConfigError(
                f'set_weights needs a WeightedMix, but the mix is a '
                f"{type(self.mix).__name__}. Set mix=dict(type='WeightedMix')."
            )
        return self.mix

    def bind(self, max_iters: int, seed: int, accumulation: int = 1) -> None:
        """Tell the mix about the run."""
        shapes = [source.shape for source in self.sources.values()]
        run = RunShape(shapes, max_iters, self.epoch_length, seed, accumulation)
        with error_context(type(self.mix).__name__):
            self.mix.bind(run)
            self.combination = combination_of(self.mix, run.names)
        for source in self.sources.values():
            self.check_fits(source)
        if self.cursor.shares is not None:
            self.set_shares(self.cursor.shares)

    def check_fits(self, source: Source) -> None:
        """Refuse a source that the mix cannot use."""
        shape = source.shape
        self.mix.check_source(shape)
        if shape.is_stream and self.combination.collates_together:
            raise ConfigError(
                f"source {source.name!r} collates its own batches, so combine='concat' "
                "cannot take its samples. Use 'tuple', 'dict' or 'sum'."
            )

    def rewind_samplers(self, run_seed: int) -> None:
        """Give each source a sampler that has not been read, under the run's seed."""
        self._extra_draws = None
        for number, (name, source) in enumerate(self.sources.items()):
            seed = seed_beside_main(run_seed, name) if number else run_seed
            if self._draws.pop(name, None) is not None or seed != source.seed:
                self.sources[name] = source.with_seed(seed)

    def read(self, stop: int) -> Iterator[Iteration]:
        """Return the iterations from the cursor, as it is now, up to ``stop``."""
        ahead = {}
        for name, source in self.sources.items():
            draws = self._draws.get(name) or self._open(source)
            self._draws[name], ahead[name] = itertools.tee(draws)
        start = self.cursor.iteration
        extra = self._extra_draws or self.mix.extra_draws(self.sources, start)
        self._extra_draws, extra = itertools.tee(extra)
        chosen = self._choose(start, stop, self.cursor.memory, ahead)
        return (Iteration(*choice, next(extra)) for choice in chosen)

    def commit(self, iteration: Iteration, streams: Mapping[str, Position]) -> None:
        """Move the cursor past ``iteration``. ``streams`` has their new positions."""
        cursor = self.cursor
        for name, _, _, rows in itertools.chain.from_iterable(iteration.steps):
            if rows is not None:
                source = self.sources[name]
                next(self._draws[name])
                position = cursor.positions[name].after(len(rows) * source.ranks[1])
                if position.batches == source.pass_length:
                    position = position.on_new_pass()
                cursor.positions[name] = position
        if self._extra_draws is not None:
            next(self._extra_draws)
        cursor.positions.update(streams)
        cursor.iteration += 1
        cursor.steps += len(iteration.steps)
        cursor.memory = iteration.memory

    def set_shares(self, shares: list[float]) -> None:
        """Draw by ``shares`` from the cursor on."""
        self.weighted_mix.set_shares(shares)
        self.cursor.shares = shares

    def begin_new_pass(self, source: Source) -> None:
        """Put ``source`` in place of the source of that name, and start a new pass."""
        name, positions = source.name, self.cursor.positions
        self.sources[name] = source
        positions[name] = positions[name].on_new_pass()
        self._draws.pop(name, None)
        self._extra_draws = None

    def count_steps(self, stop: int) -> int:
        """Count the exact steps from the cursor to iteration ``stop``."""
        start = self.cursor.iteration
        if self.combination.joint:
            return stop - start
        return self.mix.count_steps(start, stop, self.cursor.memory)

    def _open(self, source: Source) -> Iterator[Draw]:
        if not isinstance(source, IndexedSource):
            return itertools.repeat(Draw(source.name))
        passes, batches, _ = self.cursor.positions[source.name]
        return SamplerOrder(source).passes(passes, batches)

    def _choose(
        self, start: int, stop: int, memory: Memory, draws: Mapping[str, Iterator[Draw]]
    ) -> Iterator[tuple[Sequence[Sequence[Draw]], Memory]]:
        for iteration in range(start, stop):
            names, memory = self.mix.choose(iteration, memory)
            if not names or not draws.keys() >= set(names):
                where = f'{type(self.mix).__name__} at iteration {iteration}'
                with error_context(where):
                    check_keys('source', names or [None], draws)
            try:
                chosen = [next(draws[name]) for name in names]
            except StopIteration:  # only the draws of a `SinglePass` end
                return
            yield self.combination.split(chosen), memory


class SinglePass(Plan):
    """A plan of one source, which ends where its sampler does."""

    def __init__(self, source: IndexedSource, pass_index: int) -> None:
        super().__init__([source], RatioMix())
        self.bind(sys.maxsize, source.seed)
        self._draws[source.name] = SamplerOrder(source).one_pass(pass_index)

    @property
    def worker_seed(self) -> int:
        return derive_key(self.main.seed, self.main.ranks[0])
