"""Refuses to watch a key under a set that the validation loop does not have."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import torch
from mmengine.evaluator import Evaluator
from mmengine.hooks import CheckpointHook, EarlyStoppingHook
from mmengine.runner import Runner, ValLoop

from ..compat.optim import schedulers_of
from ..context import using_source
from ..errors import ConfigError
from ..ranks import across_ranks
from ..seeding import preserve_generators
from ..sharded import whole
from ..sources.routes import model_for
from ..toolboxes.common.models import branches_of
from .model_state import eval_mode
from .observed import validation_sets
from .outputs import split_off_losses
from .sets import EvalSet, SetsLoop


def check_monitors(runner: Runner) -> None:
    """Look at ``score``, ``save_best``, early stopping and schedulers. A collective."""
    loop = runner.val_loop
    if not isinstance(loop, SetsLoop) and type(loop) is not ValLoop:
        return  # it may report anything
    named = {one.name: one for one in loop.sets} if isinstance(loop, SetsLoop) else {}
    names = [name for name in named if name is not None]
    for watcher, key in _watched(runner):
        prefixes = [name for name in names if key.startswith(f'{name}/')]
        readings = [
            *((named[name], key[len(name) + 1 :]) for name in prefixes),
            (named.get(None), key.removeprefix('mean/') if names else key),
        ]
        if not any(_may_report(runner, *reading) for reading in readings):
            listed = ', '.join(map(repr, [*names, 'mean'])) if names else 'none'
            raise ConfigError(
                f'{watcher} watches {key!r}, but validation reports nothing under '
                f'{key.rpartition("/")[0]!r}. Its sets besides the main one: {listed}. '
                "Mend the key, or add the set to val_cfg with type='OmniValLoop'; an "
                'OmniEvalHook only observes.'
            )


def _watched(runner: Runner) -> Iterator[tuple[str, str]]:
    if isinstance(runner.val_loop, SetsLoop):
        yield from (('score', key) for key in runner.val_loop.score)
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook) and hook.save_best:
            yield from (('save_best', key) for key in hook.key_indicators)
        elif isinstance(hook, EarlyStoppingHook) and hook.strict:
            yield 'EarlyStoppingHook', hook.monitor
    for scheduler in schedulers_of(runner):
        if key := getattr(scheduler, 'monitor', None):
            yield type(scheduler).__name__, key


def _may_report(runner: Runner, eval_set: EvalSet | None, key: str) -> bool:
    """Whether a set, or else the stock loop's, can give a result under ``key``."""
    for branch in branches_of(model_for(runner.model, getattr(eval_set, 'name', None))):
        key = key.removeprefix(f'{branch}/')
    evaluator: Evaluator = (eval_set or runner.val_loop).evaluator
    if '/' not in key or type(evaluator) is not Evaluator:
        return True
    prefixes = [getattr(metric, 'prefix', None) for metric in evaluator.metrics]
    if any(prefix and key.startswith(f'{prefix}/') for prefix in prefixes):
        return True
    # A metric without a prefix may have slashes in its own keys, so it is asked.
    bare = [metric for metric, prefix in zip(evaluator.metrics, prefixes) if not prefix]
    with whole(runner.model):
        keys = _trial_keys(runner, eval_set or validation_sets(runner)[0], bare)
    folder = key.rpartition('/')[0]
    possible = keys is None or any(one.startswith(f'{folder}/') for one in keys)
    return bool(across_ranks(possible, 'max'))


def _trial_keys(
    runner: Runner, eval_set: EvalSet, metrics: Sequence[object]
) -> list[str] | None:
    """The keys that ``metrics`` give for one batch; ``None`` if that does not tell."""
    if not metrics:
        return []
    try:
        with (
            preserve_generators(devices=True),
            eval_mode(runner.model),
            torch.no_grad(),
            using_source(eval_set.name),
        ):
            trial = Evaluator(copy.deepcopy(metrics))
            batch = next(iter(eval_set.portion))
            trial.process(split_off_losses(runner.model.val_step(batch))[0], batch)
            results = [one.compute_metrics(one.results) for one in trial.metrics]
    except Exception:  # many metrics need the whole set, so the real validation decides
        return None
    finally:
        eval_set.portion.close()
    return [key for result in results for key in result] or None
