"""A mix that takes a batch from every source in every step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..utils.errors import ConfigError, check_choice
from .amounts import Amounts
from .base import MIXES, Memory, Mix, RunShape, SourceShape
from .combine import COMBINATIONS


@MIXES.register_module()
class JointMix(Mix):
    """Each iteration is one step, on one batch from every source.

    Args:
        combine: ``'concat'`` collates all the samples as one batch. ``'tuple'`` and
            ``'dict'`` hand the model every batch at once. ``'sum'`` runs forward and
            backward on one batch after another, and then steps once.
        length: An epoch is a pass of ``'main'``, or of the shortest (``'min'``) or
            longest (``'max'``) source.
        loss_weights: For ``'sum'``, a factor for each source's loss, by name or as a
            list with main first. All ones by default.

    >>> mix = JointMix('tuple', length='min')
    >>> mix.epoch_length([SourceShape('main', 80, 10), SourceShape('web', 24, 3)])
    3
    """

    def __init__(
        self,
        combine: str = 'concat',
        length: str = 'main',
        loss_weights: Amounts | None = None,
    ) -> None:
        check_choice('combine', combine, [name for name in COMBINATIONS if name])
        check_choice('length', length, ('main', 'min', 'max'))
        if loss_weights is not None and combine != 'sum':
            raise ConfigError(
                f"loss_weights need combine='sum', but combine is {combine!r}. "
                'Change it, or weight the losses in the model.'
            )
        self.combine = combine
        self.length = length
        self.loss_weights = loss_weights

    def epoch_length(self, sources: Sequence[SourceShape]) -> int | None:
        if self.length == 'main':
            return sources[0].pass_length
        lengths = [source.pass_length for source in sources]
        pick = min if self.length == 'min' else max
        return None if None in lengths else pick(filter(None, lengths))

    def bind(self, run: RunShape) -> None:
        super().bind(run)
        self._names = run.names

    def choose(self, iteration: int, memory: Memory) -> tuple[Sequence[str], Memory]:
        return self._names, None

    def count_batches(
        self, start: int, stop: int, memory: Memory = None
    ) -> Mapping[str, float]:
        return dict.fromkeys(self._names, stop - start)
