"""How a checkpoint's optimizer and schedulers differ from those of the config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.optim import OptimWrapper

from ..compat.optim import optimizers_of
from ..errors import CheckpointError
from ..settings import Settings, fingerprint
from .given import Change

WAY_OUT = (
    "To follow the config, set resume_schedule='config' in train_cfg, or pass "
    '--resume-schedule config.'
)
#: What a scheduler changes as it runs, or takes from the optimizer.
_RUNNING = {'last_step', 'best', 'num_bad_epochs', 'cooldown_counter', 'base_values'}


def misfit(stored: Settings, wrapper: OptimWrapper) -> str | None:
    """Why the ``stored`` state cannot be that of ``wrapper``, if it cannot."""
    for name, one in optimizers_of(wrapper).items():
        if not (old := (stored.get(name, {}) if name else stored).get('param_groups')):
            return 'other optimizers' if name or len(stored) else None
        groups = one.optimizer.param_groups
        # Not its switches, of which each version of torch has more.
        defaults = one.optimizer.defaults.items()
        numbers = {k for k, v in defaults if not isinstance(v, (bool, type(None)))}
        if not numbers <= old[0].keys():
            return 'another kind of optimizer'
        if [len(g['params']) for g in old] != [len(g['params']) for g in groups]:
            return 'other parameter groups'
    return None


def other_kind(changes: Sequence[Change]) -> str | None:
    """Notice a kind that has the same settings, as AdamW has Adam's."""
    for change in changes:
        is_kind = change.path.endswith(('optimizer.type', 'optimizer.optimizer_type'))
        names = {change.old, change.new} if is_kind else set()
        if names and not names & {None, 'ZeroRedundancyOptimizer'}:
            return f'another kind of optimizer ({change.old})'
    return None


def changed_settings(
    stored: Sequence[Settings], config: Sequence[Settings], keys: Sequence[str]
) -> dict[str, str]:
    """By key, the first group in which it started otherwise than the config says."""
    changes: dict[str, str] = {}
    for old, new in zip(stored, config):
        for key in (key for key in keys if key in old and key in new):
            was, now = (one.get(f'initial_{key}', one[key]) for one in (old, new))
            is_scheduled = key == 'betas' and 'initial_momentum' in {**old, **new}
            if fingerprint(was) != fingerprint(now) and not is_scheduled:
                changes.setdefault(key, f'{key} went from {was} to {now}')
    return changes


def changed_arguments(stored: Any, states: Sequence[Settings]) -> dict[str, str]:
    """For a stock checkpoint, which names no scheduler, so that none can be revived."""
    parts = stored.values() if isinstance(stored, Mapping) else [stored or []]
    olds = [one for part in parts for one in part]
    if list(map(set, olds)) != list(map(set, states)):
        raise CheckpointError(
            'cannot resume: the checkpoint is from a stock loop, and has other '
            f'schedulers than the config. Put those back. {WAY_OUT}'
        )
    return {
        f'scheduler {key}': f"a scheduler's {key} went from {was} to {new[key]}"
        for old, new in zip(olds, states)
        for key, was in old.items()
        if key[0] != '_'
        and key not in _RUNNING
        and not callable(was)
        and was != new[key]
    }
