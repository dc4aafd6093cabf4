"""Reads the schedule off a Runner that has run dry."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import chain, islice

import numpy as np
from mmengine.runner import Runner

from ..compat.optim import accumulation, optimizers_of
from ..errors import ConfigError
from ..mixing import AutoMix, JointMix, RatioMix, WeightedMix
from ..planning.plan import Plan
from ..planning.summary import summarize
from .group_names import name_groups
from .schedule import Schedule, Shares

_SHARE_BINS = 400


def collect_schedule(
    name: str,
    runner: Runner,
    parameter: str,
    names: Mapping[int, str],
    notes: list[str],
) -> Schedule:
    """The distinct curves, labelled by the parameter ``names``, and the run's facts."""
    loop = runner.train_loop
    if not loop.iter:
        raise ConfigError('the run has no iteration. Raise max_epochs or max_iters.')
    wrappers = optimizers_of(runner.optim_wrapper).items()
    owners = [key for key, one in wrappers for _ in one.optimizer.param_groups]
    distinct: dict[bytes, tuple[np.ndarray, list[str]]] = {}
    for values, group, owner in zip(loop.values.T, loop.groups, owners):
        _, members = distinct.setdefault(values.tobytes(), (values, []))
        members += [names.get(id(tensor), owner) for tensor in group['params']]
    curves, groups = zip(*distinct.values())

    if isinstance(loop.plan.mix, AutoMix):
        notes = [*notes, 'The shares are not known in advance: AutoMix finds them.']
    scaling, lr_scale = runner.auto_scale_lr or {}, 1.0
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
    if len(plan.sources) == 1 or isinstance(plan.mix, AutoMix):
        return None
    # A ratio's pattern repeats, and would only beat against the bins.
    bins = 1 if type(plan.mix) is RatioMix else min(_SHARE_BINS, iterations)
    edges = np.linspace(0, iterations, bins + 1).astype(int).tolist()
    stretches, mix = list(zip(edges, edges[1:])), plan.mix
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
