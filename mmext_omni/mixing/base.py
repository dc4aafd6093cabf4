"""The base class and registry of mixes, and what a mix may know about a run."""

from __future__ import annotations

import inspect
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mmengine.registry import Registry

from ..extension import Plugin
from ..utils.errors import ConfigError, check_keys, error_context
from ..utils.settings import Settings, without_directives
from .amounts import Amounts

if TYPE_CHECKING:
    from ..planning.order import Draw
    from ..sources.source import Source

#: What a mix hands from one iteration to the next: plain values of its own choice.
Memory = Any


@dataclass(frozen=True)
class SourceShape:
    """A source's size, in rows and in batches a pass; ``None`` where unknown."""

    name: str
    rows: int | None
    pass_length: int | None
    #: Whether it picks its own rows, as an iterable dataset or a ready loader does.
    is_stream: bool = False


@dataclass(frozen=True)
class RunShape:
    """All that a mix's choices may depend on, besides the iteration number."""

    sources: Sequence[SourceShape]
    max_iters: int
    epoch_length: int | None = None
    seed: int = 0
    accumulation: int = 1

    @property
    def names(self) -> list[str]:
        """The sources' names, main first."""
        return [source.name for source in self.sources]


class Mix(Plugin, ABC):
    """Chooses each iteration's sources. A subclass need only write ``choose``.

    ``choose`` runs ahead of training, on every rank, and may be asked about the same
    iteration again. So it must change nothing, and use no global generator.
    """

    #: How an iteration's batches make one step, as in ``JointMix``; ``None`` for a
    #: step each.
    combine: str | None = None
    #: For ``'sum'``, a factor for each source's loss.
    loss_weights: Amounts | None = None
    #: Whether the plain log keys are main's, so that main needs no keys with its name.
    main_leads = False
    #: Whether ``choose`` alone tells the sources' shares, before training.
    shares_are_known = True
    #: Whether the mix takes gradients itself, for which each rank needs a whole model.
    needs_gradients = False
    #: The source that the mix trains for, if not main. BatchNorm keeps that source's
    #: statistics.
    target_source: str | None = None

    run: RunShape

    def __init_subclass__(cls) -> None:
        # A parent's closed formulas hold only for the parent's choices.
        for name in ('count_steps', 'count_batches'):
            if 'choose' in vars(cls) and name not in vars(cls):
                setattr(cls, name, getattr(Mix, name))

    def epoch_length(self, sources: Sequence[SourceShape]) -> int | None:
        """Return the default iterations per epoch, or ``None`` if a size is missing.

        Args:
            sources: The sizes of the sources, main first.
        """
        return sources[0].pass_length

    def bind(self, run: RunShape) -> None:
        """Learn the run's shape, and refuse settings that do not fit it.

        Args:
            run: The shape, which is kept as ``self.run``.
        """
        self.run = run

    @abstractmethod
    def choose(self, iteration: int, memory: Memory) -> tuple[Sequence[str], Memory]:
        """Name the source of each batch of ``iteration``.

        Args:
            iteration: The value of ``runner.iter``.
            memory: What the call for the previous iteration returned; ``None`` at
                first. It goes into checkpoints, so keep to plain values.

        Returns:
            The names, and the memory for the next call.
        """

    def check_source(self, source: SourceShape) -> None:
        """Refuse a source that the mix cannot use. Hooks may swap main at any time."""

    def extra_draws(
        self, sources: Mapping[str, Source], start: int
    ) -> Iterator[Sequence[Draw]]:
        """Yield, for each iteration from ``start``, batches to load and not train on.

        The mix's ``loop_extension`` takes them from ``PlanLoader.extra_steps``.
        """
        return itertools.repeat(())

    def is_paused(self, name: str, iteration: int) -> bool:
        """Return whether a source is known to be switched off at an iteration."""
        return False

    def count_steps(self, start: int, stop: int, memory: Memory = None) -> int:
        """Count the exact steps in ``replay(start, stop, memory)``, at one a batch."""
        return sum(map(len, self.replay(start, stop, memory)))

    def count_batches(
        self, start: int, stop: int, memory: Memory = None
    ) -> Mapping[str, float]:
        """Count each source's expected batches in ``replay(start, stop, memory)``."""
        counts = Counter(dict.fromkeys(self.run.names, 0))
        for names in self.replay(start, stop, memory):
            counts.update(names)
        return counts

    def replay(
        self, start: int, stop: int, memory: Memory = None
    ) -> Iterator[Sequence[str]]:
        """Yield the sources of each iteration in a range.

        Args:
            start: The first iteration.
            stop: The iteration after the last.
            memory: What ``choose`` is given at ``start``.
        """
        for iteration in range(start, stop):
            names, memory = self.choose(iteration, memory)
            yield names


def sum_of_passes(sources: Sequence[SourceShape]) -> int | None:
    """Add up the pass lengths of ``sources``; ``None`` if any has no length."""
    lengths = [s.pass_length for s in sources if s.pass_length is not None]
    return sum(lengths) if len(lengths) == len(sources) else None


def _build_mix(cfg: Mix | Settings, registry: Registry) -> Mix:
    # mmengine's builder would warn that this registry lacks the toolbox's scope.
    if isinstance(cfg, Mix):
        return cfg
    if not isinstance(cfg, Mapping) or 'type' not in cfg:
        raise ConfigError(
            f"mix must be a dict with a type, such as dict(type='RatioMix'), but is "
            f'{cfg!r}.'
        )
    args = without_directives(cfg)
    kind = args.pop('type')
    if isinstance(kind, str):
        kind = registry.get(kind) or kind  # a dumped config has the dotted path
    if not callable(kind):
        check_keys('mix', [kind], registry.module_dict)
    with error_context(kind.__name__):
        parameters = inspect.signature(kind).parameters
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            check_keys('key', args, parameters)
        return kind(**args)


MIXES = Registry('mix', build_func=_build_mix, scope='mmext_omni')
