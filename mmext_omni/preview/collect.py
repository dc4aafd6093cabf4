"""Reads the schedule off a Runner that has run dry."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, islice

import numpy as np
from mmengine.runner import Runner

from ..compat.optim import accumulation, optimizers_of
from ..mixing import JointMix, RatioMix, WeightedMix
from ..planning.plan import Plan
from ..planning.summary import summarize
from ..utils.errors import ConfigError
from ..utils.settings import type_name
from .schedule import Schedule, Shares

_SHARE_BINS = 400
_MOST_PARTS = 2


def collect_schedule(
    name: str,
    runner: Runner,
    parameter: str,
    names: Mapping[int, str],
    notes: list[str],
) -> Schedule:
    """Return the ``Schedule`` of a finished dry run.

    It has each distinct curve once, labelled from the parameters' ``names``.
    """
    loop = runner.train_loop
    if not loop.iter:
        raise ConfigError('the run has no iteration. Raise max_epochs or max_iters.')
    wrappers = optimizers_of(runner.optim_wrapper).items()
    owners = [key for key, wrapper in wrappers for _ in wrapper.optimizer.param_groups]
    distinct: dict[bytes, tuple[np.ndarray, list[str]]] = {}
    for values, group, owner in zip(loop.values.T, loop.groups, owners):
        _, members = distinct.setdefault(values.tobytes(), (values, []))
        members += [names.get(id(tensor), owner) for tensor in group['params']]
    curves, groups = zip(*distinct.values())

    if not loop.plan.mix.shares_are_known:
        finder = type_name(loop.plan.mix)
        notes = [*notes, f'The shares are not known in advance: {finder} finds them.']
    scaling = runner.auto_scale_lr or {}
    lr_scale = 1.0
    if scaling.get('enable'):
        total_batch = runner.world_size * loop.plan.main.batch_size
        lr_scale = total_batch / scaling['base_batch_size']
    return Schedule(
        name=name,
        parameter=parameter,
        curves=dict(zip(name_groups(groups), curves)),
        by_epoch=loop.by_epoch,
        epoch_length=len(loop.dataloader) if loop.by_epoch else loop.plan.epoch_length,
        ngpus=runner.world_size,
        accumulation=accumulation(runner.optim_wrapper),
        lr_scale=lr_scale,
        sources=summarize(loop.plan, loop.iter),
        shares=_shares(loop.plan, loop.iter),
        notes=[*notes, *loop.notes],
        origins=loop.origins,
        classes=loop.class_table,
    )


def _shares(plan: Plan, iterations: int) -> Shares | None:
    if len(plan.sources) == 1 or not plan.mix.shares_are_known:
        return None
    # A ratio's pattern repeats, and would only beat against the bins.
    bins = 1 if type(plan.mix) is RatioMix else min(_SHARE_BINS, iterations)
    edges = np.linspace(0, iterations, bins + 1).astype(int).tolist()
    stretches = list(zip(edges, edges[1:]))
    mix = plan.mix
    if type(mix) in (RatioMix, WeightedMix, JointMix):
        parts = [mix.count_batches(*stretch) for stretch in stretches]
    else:  # in one go, since a user's mix may remember
        choices = mix.replay(0, iterations)
        parts = [Counter(chain(*islice(choices, b - a))) for a, b in stretches]
    counts = np.array([[part[n] for n in plan.sources] for part in parts], float)
    joint = plan.combination.joint  # then the sources have the same steps
    if joint:
        counts *= [source.batch_size or 1 for source in plan.sources.values()]
    shares = counts / counts.sum(axis=1, keepdims=True)
    by_source = dict(zip(plan.sources, shares.T))
    return Shares('samples' if joint else 'steps', np.array(edges), by_source)


def name_groups(groups: Sequence[Sequence[str]]) -> list[str]:
    """Return a short, distinct title for each list of parameter names.

    >>> name_groups([['trunk.0.weight', 'trunk.1.weight'], ['head.weight']])
    ['trunk', 'head']
    >>> name_groups([[f'{n}.weight' for n in 'abc'], [f'{n}.bias' for n in 'abc']])
    ['*.weight', '*.bias']
    """
    if len(groups) == 1:
        return ['all parameters']
    owners = defaultdict(set)
    for number, names in enumerate(groups):
        for name in names:
            for prefix in _prefixes(name):
                owners[prefix].add(number)

    titles: list[str] = []
    for number, names in enumerate(groups):
        modules = (
            next((p for p in _prefixes(n) if len(owners[p]) == 1), n) for n in names
        )
        title = _abridge(list(dict.fromkeys(modules)), names)
        if not title or title in titles:
            title = f'{title} (group {number})'.strip()
        titles.append(title)
    return titles


def _prefixes(name: str) -> list[str]:
    parts = name.split('.')
    return ['.'.join(parts[:length]) for length in range(1, len(parts) + 1)]


def _abridge(modules: list[str], names: Sequence[str]) -> str:
    if len(modules) <= _MOST_PARTS:
        return ', '.join(modules)
    endings = {name.rpartition('.')[2] for name in names}
    if len(endings) == 1:
        return f'*.{endings.pop()}'
    return f'{modules[0]} and {len(modules) - 1} more'
