"""The draws that ``AutoMix`` measures. They take nothing from training's."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..errors import ConfigError, describe
from ..hashing import derive_key
from ..mixing import AutoMix, Mix
from ..sources.source import IndexedSource, Source
from .order import Draw, Order


def probe_draws(
    mix: Mix, sources: Mapping[str, Source], start: int
) -> Iterator[Sequence[Draw]]:
    """For each iteration from ``start``, none or a round: the target's two first."""
    if not isinstance(mix, AutoMix):
        return itertools.repeat(())
    done, indexed = mix.rounds_before(start), {}
    for name, source in sources.items():
        if isinstance(source, IndexedSource) and mix.is_probed(name):
            indexed[name] = _draws(source, done * (2 if name == mix.target else 1))
    target = indexed.pop(mix.target)
    rounds = zip(target, target, *indexed.values())
    return (next(rounds) if mix.is_due(i) else () for i in itertools.count(start))


def _draws(source: IndexedSource, skip: int) -> Iterator[Draw]:
    order = Order(_with_own_sampler(source))
    # Passes below 0, so that a row is never augmented as it is in training.
    draws = order.passes(*divmod(skip, source.pass_length or 1))
    return (draw._replace(pass_index=-1 - draw.pass_index) for draw in draws)


def _with_own_sampler(source: IndexedSource) -> IndexedSource:
    twin = source.afresh(derive_key(source.seed, 'probes') >> 33)
    if twin.loader is not source.loader:
        return twin
    try:
        same_rows = {id(source.dataset): source.dataset}
        return replace(twin, loader=copy.deepcopy(source.loader, same_rows))
    except Exception as error:
        raise ConfigError(
            f'AutoMix needs a second sampler for source {source.name!r}, and cannot '
            f'copy that of its DataLoader ({describe(error)}). Give the source as a '
            'dataloader dict.'
        ) from error
