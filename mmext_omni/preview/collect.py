"""Reads the schedule off a Runner that has run dry."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from mmengine.runner import Runner

from ..compat.optim import accumulation
from ..errors import ConfigError
from ..loading.plan import Plan
from ..loading.summary import summarize
from ..loops.dry import optimizers_of
from ..mixing import RatioMix
from .labels import label_groups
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
    curves: list[np.ndarray] = []
    members: list[list[str]] = []
    for values, group, owner in zip(loop.values.T, loop.groups, owners):
        same = (
            n
            for n, curve in enumerate(curves)
            if curve[0] == values[0] and np.array_equal(curve, values)
        )
        if (number := next(same, len(curves))) == len(curves):
            curves.append(values)
            members.append([])
        members[number] += [names.get(id(tensor), owner) for tensor in group['params']]

    scaling, lr_scale = runner.auto_scale_lr or {}, 1.0
    if scaling.get('enable'):
        lr_scale = (
            runner.world_size * loop.plan.main.batch_size / scaling['base_batch_size']
        )
    return Schedule(
        name=name,
        parameter=parameter,
        curves=dict(zip(label_groups(members), curves)),
        by_epoch=loop.by_epoch,
        epoch_length=len(loop.dataloader) if loop.by_epoch else loop.plan.epoch_length,
        ngpus=runner.world_size,
        accumulation=accumulation(runner.optim_wrapper),
        lr_scale=lr_scale,
        sources=summarize(loop.plan, loop.iter),
        shares=_shares(loop.plan, loop.iter),
        notes=[*notes, *loop.notes],
    )


def _shares(plan: Plan, iterations: int) -> Shares | None:
    if len(plan.sources) == 1:
        return None
    # A ratio's pattern repeats, and would only beat against the bins.
    bins = 1 if isinstance(plan.mix, RatioMix) else min(_SHARE_BINS, iterations)
    edges = np.linspace(0, iterations, bins + 1).astype(int).tolist()
    batches = map(plan.mix.count_batches, edges, edges[1:])
    counts = np.array(
        [[part[name] for name in plan.sources] for part in batches], float
    )
    joint = plan.mix.combine is not None  # then every source is in every step
    if joint:
        counts *= [source.batch_size or 1 for source in plan.sources.values()]
    shares = counts / counts.sum(axis=1, keepdims=True)
    return Shares(
        'samples' if joint else 'steps',
        np.array(edges),
        dict(zip(plan.sources, shares.T)),
    )
