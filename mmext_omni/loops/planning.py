"""From a train loop's settings to its plan, for the real loops and the dry one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.runner import Runner

from ..compat.runner import shared_seed
from ..loading.config import build_sources
from ..loading.plan import Plan
from ..mixing import MIXES

DEFAULT_MIX = dict(type='RatioMix')


def build_plan(
    runner: Runner,
    dataloader: Any,
    sources: Any = None,
    mix: Any = None,
    main_name: str = 'main',
    epoch_length: int | None = None,
) -> Plan:
    """Build the mix first, since its mistakes show without waiting for datasets."""
    built_mix = MIXES.build(DEFAULT_MIX if mix is None else mix)
    built_sources = build_sources(dataloader, main_name, sources, shared_seed(runner))
    return Plan(built_sources, built_mix, epoch_length)


def loader_length(plan: Plan, runner: Runner, max_iters: int | None) -> int:
    """``len(runner.train_dataloader)``; ``max_iters`` is ``None`` in the epoch loop."""
    if max_iters is None:
        return plan.require_epoch_length('The epoch loop')
    if schedules_by_epoch(runner.param_schedulers):
        return plan.require_epoch_length('convert_to_iter_based')
    return plan.epoch_length or max_iters


def schedules_by_epoch(schedulers: Any) -> bool:
    """Whether any scheduler config turns epochs into iterations."""
    if isinstance(schedulers, Mapping):
        if 'type' in schedulers:
            return bool(schedulers.get('convert_to_iter_based'))
        schedulers = list(schedulers.values())
    return isinstance(schedulers, (list, tuple)) and any(
        map(schedules_by_epoch, schedulers)
    )
