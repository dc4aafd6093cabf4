"""Checks before training that validation has its images and the watched keys."""

from __future__ import annotations

import copy
import io
import itertools
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout

import torch
from mmengine.dataset import BaseDataset
from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook
from mmengine.runner import Runner, ValLoop

from ..compat.ancestry import is_stock
from ..compat.optim import schedulers_of
from ..compat.rows import stored_row
from ..distributed.collectives import failing_together
from ..extension import OmniEvalLoop, gathered
from ..sources.routes import model_for
from ..sources.set_entries import title_of
from ..toolboxes.common.datasets import common_annotations, leaves
from ..toolboxes.common.metrics import is_per_class, rules_of
from ..toolboxes.common.models import branches_of
from ..utils.context import using_source
from ..utils.errors import (
    ConfigError,
    describe_error,
    did_you_mean,
    error_context,
    log,
    quote_some,
)
from ..utils.seeding import preserve_generators
from .engine import eval_mode, precision
from .hook_sets import validation_datasets, validation_sets
from .outputs import split_off_losses
from .score import SCORE
from .sets import EvalSet


def check_validation(runner: Runner, reported: Collection[str]) -> None:
    """Refuse a validation that would fail, or lack a watched key. A collective.

    Args:
        runner: The Runner, as training starts.
        reported: The keys that a resumed run has reported so far.
    """
    with failing_together():
        for name, dataset in validation_datasets(runner).items():
            with error_context(title_of(name)):
                check_images_are_there(dataset)
                _warn_if_trained_on(title_of(name), dataset, runner)
    _check_watched_keys(runner, reported)


def _warn_if_trained_on(title: str, dataset: object, runner: Runner) -> None:
    for name, source in getattr(runner.train_loop, 'datasets', {}).items():
        if path := common_annotations(dataset, source):
            log(
                f'{title[0].upper()}{title[1:]} reads {path}, as source {name!r} does, '
                'so it scores images that are trained on. omni-check lists them.'
            )


def _check_watched_keys(runner: Runner, reported: Collection[str]) -> None:
    """Check the keys of ``score``, ``save_best``, early stopping and schedulers."""
    loop = runner.val_loop
    if not isinstance(loop, OmniEvalLoop) and type(loop) is not ValLoop:
        return  # it may report anything
    known = {'auto', *reported}
    if getattr(loop, 'score', None):
        known.add(SCORE)
    watched = [(watcher, key) for watcher, key in _watched(runner) if key not in known]
    if any(map(_may_add_keys, runner.hooks)):
        # Only `score` is computed before such a hook sees the metrics.
        watched = [(watcher, key) for watcher, key in watched if watcher == 'score']
    if not watched:
        return
    sets = validation_sets(runner)
    trials = {eval_set.name: _Trial(runner, eval_set) for eval_set in sets}
    names = [name for name in trials if name is not None]
    for watcher, key in watched:
        if not _may_report(trials, key):
            seen = [
                eval_set.prefix + seen_key
                for eval_set, trial in zip(sets, trials.values())
                for seen_key in trial.keys
            ]
            raise ConfigError(_explanation(watcher, key, seen, names))


def _may_add_keys(hook: Hook) -> bool:
    """Return whether ``hook`` is a user's hook that may add to the metrics."""
    method = hook.after_val_epoch
    is_ours = getattr(method, '__module__', '').startswith('mmext_omni.')
    return not (is_stock(method) or is_ours)


def _may_report(trials: dict[str | None, _Trial], key: str) -> bool:
    for name, trial in trials.items():
        prefix = f'{name}/'
        if (
            name
            and key.startswith(prefix)
            and trial.may_report(key.removeprefix(prefix))
        ):
            return True
    if len(trials) > 1 and key.startswith('mean/'):
        key = key.removeprefix('mean/')
        answers = [trial.may_report(key) for trial in trials.values()]
        return any(answers) if is_per_class(key) else all(answers)
    return trials[None].may_report(key)


def _explanation(watcher: str, key: str, known: list[str], sets: list[str]) -> str:
    hint = ''
    if known:
        hint = f'{did_you_mean(key, known)} It reports {quote_some(known)}.'
    other_sets = quote_some([*sets, 'mean']) if sets else 'none'
    return (
        f'{watcher} watches {key!r}, but validation reports no such key.{hint} Its '
        f'sets besides the main one: {other_sets}. Fix the key, or add the set to '
        "val_cfg with type='OmniValLoop'; an OmniEvalHook only observes. A metric must "
        'report the key for an untrained model too, if only as NaN.'
    )


def _watched(runner: Runner) -> Iterator[tuple[str, str]]:
    """Yield each metric key that something watches, as (watcher, key)."""
    if isinstance(runner.val_loop, OmniEvalLoop):
        yield from (('score', key) for key in runner.val_loop.score)
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook) and hook.save_best:
            yield from (('save_best', key) for key in hook.key_indicators)
        elif isinstance(hook, EarlyStoppingHook):
            yield 'EarlyStoppingHook', hook.monitor
    for scheduler in schedulers_of(runner):
        if key := getattr(scheduler, 'monitor', None):
            yield type(scheduler).__name__, key


class _Trial:
    """Learns a set's keys by scoring the untrained model with copies of its metrics.

    Attributes:
        keys: The keys that the set is known to report so far.
    """

    def __init__(self, runner: Runner, eval_set: EvalSet) -> None:
        self._runner, self._set = runner, eval_set
        self.keys: dict[str, None] = {}

    def may_report(self, key: str) -> bool:
        """Return ``False`` only if the set is certain not to report ``key``."""
        runner, evaluator = self._runner, self._set.evaluator
        for branch in branches_of(model_for(runner.model, self._set.name)):
            key = key.removeprefix(f'{branch}/')
        is_loss = '/' not in key and getattr(runner.val_loop, 'compute_loss', False)
        if (
            evaluator is None
            or type(evaluator) is not Evaluator
            or is_loss
            or key in self.keys
        ):
            return True
        metrics = [
            metric for metric in evaluator.metrics if key.startswith(_prefix(metric))
        ]
        if any(type(metric).evaluate is not BaseMetric.evaluate for metric in metrics):
            return True  # it may add keys, and cannot be tried on one rank
        unlisted = []  # the metrics whose keys no toolbox's table gives
        for metric in metrics:
            if known_keys := rules_of(metric).known_keys(metric):
                self._record_keys(metric, known_keys)
            else:
                unlisted.append(metric)
        if key in self.keys or (not unlisted and '/' in key):
            return key in self.keys
        # One batch finds nearly every key. A rare class's key needs the whole set.
        return any(self._finds(key, unlisted, batches) for batches in (1, None))

    def _finds(self, key: str, metrics: list[object], batches: int | None) -> bool:
        with gathered(self._runner.model), self._set.being_scored():
            try:
                is_conclusive = self._score(copy.deepcopy(metrics), batches)
            except Exception:  # many need the whole set, so the real validation decides
                is_conclusive = False
            finally:
                self._set.shard.close()
        shared = all_gather_object((self.keys, is_conclusive))  # all ranks decide alike
        self.keys = {key: None for keys, _ in shared for key in keys}
        return key in self.keys or not all(conclusive for _, conclusive in shared)

    def _score(self, metrics: list[object], batches: int | None) -> bool:
        """Record the keys, and return whether every metric has reported something."""
        runner, eval_set = self._runner, self._set
        trial = Evaluator(metrics)
        with (
            preserve_generators(devices=True),
            eval_mode(runner.model),
            torch.no_grad(),
            using_source(eval_set.name),
            _silenced(runner.logger),
        ):
            for batch in itertools.islice(eval_set.shard, batches):
                with precision(runner.model, runner.val_loop.fp16):
                    batch = eval_set.for_model(batch)
                    outputs = runner.model.val_step(batch)
                outputs, losses = split_off_losses(outputs)
                if losses:
                    self.keys.update(dict.fromkeys([*losses, 'val_loss']))
                trial.process(eval_set.for_metric(outputs), batch)
            results = [
                metric.compute_metrics(metric.results) for metric in trial.metrics
            ]
        for metric, keys in zip(trial.metrics, results):
            self._record_keys(metric, keys)
        return all(results)

    def _record_keys(self, metric: object, keys: Collection[str]) -> None:
        self.keys.update(dict.fromkeys(_prefix(metric) + key for key in keys))


def _prefix(metric: object) -> str:
    prefix = getattr(metric, 'prefix', None)
    return f'{prefix}/' if prefix else ''


@contextmanager
def _silenced(logger: logging.Logger) -> Iterator[None]:
    """Keep the tables that metrics print for the trial out of the log."""
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled


def check_images_are_there(dataset: object) -> None:
    """Refuse a dataset whose first or last image is missing."""
    for leaf in leaves(dataset):
        if not isinstance(leaf, BaseDataset) or len(leaf) == 0:
            continue
        for row in {0, len(leaf) - 1}:
            path = stored_row(leaf, row).get('img_path')
            if isinstance(path, str) and '://' not in path and not os.path.exists(path):
                _try_to_load(leaf, row, path)  # since a backend may know the path


def _try_to_load(dataset: BaseDataset, row: int, path: str) -> None:
    try:
        with preserve_generators():
            dataset[row]
    except Exception as error:
        raise ConfigError(
            f'its image {path} is missing ({describe_error(error)}). Check the '
            'data_root and the data_prefix of its dataset.'
        ) from error
