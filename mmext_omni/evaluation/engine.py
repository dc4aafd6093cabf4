"""Runs a model over evaluation sets, for the loops and for the hook alike."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from mmengine import dist
from mmengine.dist import broadcast, get_world_size
from mmengine.evaluator import Evaluator
from mmengine.model import BaseModel
from mmengine.runner import autocast
from torch import nn

from ..extension import ShardedModel, gathered
from ..sources.routes import model_for
from ..sources.set_entries import title_of
from ..toolboxes.common.metrics import is_no_score, is_per_class
from ..toolboxes.common.models import branches_of, default_branch, predicting_on
from ..utils.context import using_source
from ..utils.errors import ConfigError, add_note, check_choice, error_context, log
from ..utils.patching import overriding
from ..utils.tensors import as_scalar
from .class_scores import ClassScores, noting_class_scores
from .losses import Losses, forward_in_mode
from .outputs import LossMeans, per_sample, per_sample_on_cpu, split_off_losses
from .sets import EvalSet

Metrics = dict[str, Any]


class EvalCallback:
    """Receives the events of an evaluation. This base class ignores them."""

    def evaluating(self, eval_set: EvalSet) -> AbstractContextManager[None]:
        """Return a context that is open while ``eval_set`` is evaluated."""
        return nullcontext()

    def before_batch(self, batch: object) -> None:
        """Handle ``batch`` before the model sees it."""

    def after_batch(self, batch: object, outputs: object) -> None:
        """Handle a batch's ``outputs`` after the evaluator has processed them."""

    def wants_results(self, eval_set: EvalSet) -> bool:
        """Return whether to keep all of a set's results, for ``take_results``."""
        return False

    def take_results(self, eval_set: EvalSet, results: list[Any]) -> None:
        """Receive one result for each sample, in dataset order, on rank 0."""

    def take_class_scores(self, scores: ClassScores) -> None:
        """Receive a set's scores for each class, whose keys begin with its name."""


@dataclass(frozen=True)
class EvalEngine:
    """The settings of an evaluation, and the code that runs it.

    Args:
        stage: ``'val'`` or ``'test'``: which step method predicts.
        mode: The model's forward mode.
        fp16: Run under autocast.
        compute_loss: Report each set's loss too, from a second forward pass.
        broadcast_bn_buffer: Use rank 0's BatchNorm statistics on every rank.
        collect_device: Gather results through ``'cpu'`` files or the ``'gpu'``. By
            default each metric keeps its own choice.
    """

    stage: str = 'val'
    mode: str = 'predict'
    fp16: bool = False
    compute_loss: bool = False
    broadcast_bn_buffer: bool = True
    collect_device: str | None = None

    def __post_init__(self) -> None:
        check_choice('collect_device', self.collect_device, (None, 'cpu', 'gpu'))

    def check(self, model: BaseModel, sets: Sequence[EvalSet]) -> None:
        """Refuse, before training, a set whose loss cannot be right."""
        if not self.compute_loss:
            return
        for eval_set in sets:
            with error_context(title_of(eval_set.name)):
                Losses(model, model_for(model, eval_set.name), eval_set.built)

    def branches(self, model: BaseModel, eval_set: EvalSet) -> Sequence[str]:
        """Return the branches of the set's model that are scored separately."""
        is_validation = (self.stage, self.mode) == ('val', 'predict')
        return branches_of(model_for(model, eval_set.name)) if is_validation else ()

    def run(
        self, model: BaseModel, sets: Sequence[EvalSet], callback: EvalCallback
    ) -> Metrics:
        """Return every set's metrics, and their means.

        The model must be in eval mode.
        """
        scores = []
        with (
            torch.no_grad(),
            gathered(model),
            using_rank0_bn_statistics(model, self.broadcast_bn_buffer),
        ):
            for eval_set in sets:
                with (
                    using_source(eval_set.name),
                    callback.evaluating(eval_set),
                    eval_set.being_scored(),
                ):
                    scores.append(self._run_branches(model, eval_set, callback))
        metrics: Metrics = {}
        for eval_set, set_metrics in zip(sets, scores):
            _merge(metrics, set_metrics, eval_set.prefix, title_of(eval_set.name))
        if len(sets) > 1:
            _merge(metrics, _means(scores), 'mean/', 'the mean over the sets')
        return metrics

    def _run_branches(
        self, model: BaseModel, eval_set: EvalSet, callback: EvalCallback
    ) -> Metrics:
        """Score a set once, or once for each branch of its model.

        The default branch's metrics also appear under plain keys.
        """
        if not (branches := self.branches(model, eval_set)):
            return self._run_set(model, eval_set, callback)
        scores = {}
        set_model = model_for(model, eval_set.name)
        for branch in branches:
            with predicting_on(set_model, branch):
                scores[branch] = self._run_set(model, eval_set, callback)
        named = {
            f'{branch}/{key}': value
            for branch, branch_metrics in scores.items()
            for key, value in branch_metrics.items()
        }
        return {**scores[default_branch(set_model)], **named}

    def _run_set(
        self, model: BaseModel, eval_set: EvalSet, callback: EvalCallback
    ) -> Metrics:
        evaluator = eval_set.evaluator
        wants_results = callback.wants_results(eval_set)
        if evaluator:
            for metric in evaluator.metrics:
                getattr(metric, 'results', []).clear()  # what a failed evaluation left
        results: list[Any] = []
        computed_means, returned_means = LossMeans(), LossMeans()
        set_model = model_for(model, eval_set.name)
        loss = Losses(model, set_model, eval_set.built) if self.compute_loss else None

        for number, batch in enumerate(map(eval_set.for_model, eval_set.shard)):
            callback.before_batch(batch)
            try:
                with precision(model, self.fp16):
                    computed_losses = loss.of(batch) if loss else {}
                    outputs, returned_losses = self._forward(model, batch)
            except Exception as error:
                rows = eval_set.shard.describe(number)
                add_note(error, f'This happened in {title_of(eval_set.name)}, {rows}.')
                raise
            if computed_losses or returned_losses:
                samples = len(per_sample(outputs))
                computed_means.add(computed_losses, samples)
                returned_means.add(returned_losses, samples)
            scored = eval_set.for_metric(outputs) if self.mode == 'predict' else outputs
            if evaluator is not None:
                evaluator.process(data_samples=scored, data_batch=batch)
            if evaluator is None or wants_results:
                results += per_sample_on_cpu(scored)
            callback.after_batch(batch, outputs)
        if loss:
            with precision(model, self.fp16):
                loss.join_remaining_collectives()
        with error_context(title_of(eval_set.name)):
            eval_set.shard.check_was_read()

        if evaluator is None or wants_results:
            results = self._collect(eval_set, results)
        by_class: ClassScores = {}
        if eval_set.name is not None:  # metrics print tables that do not say whose
            log(f'Scoring {title_of(eval_set.name)}.', logging.INFO)
        try:
            with (
                _collecting_on(self.collect_device, evaluator),
                noting_class_scores(evaluator, by_class),
            ):
                metrics = _score(eval_set, results)
        except Exception as error:
            add_note(error, f'This happened in scoring {title_of(eval_set.name)}.')
            raise
        callback.take_class_scores(
            {eval_set.prefix + k: v for k, v in by_class.items()}
        )
        if wants_results and dist.is_main_process():
            callback.take_results(eval_set, results)
        loss_means = returned_means.gather()
        if loss_means:
            loss_means[f'{self.stage}_loss'] = sum(
                loss_means[key] for key in loss_means if 'loss' in key
            )
        loss_means.update(computed_means.gather())
        _merge(metrics, loss_means, '', f'the loss of {title_of(eval_set.name)}')
        return metrics

    def _forward(
        self, model: BaseModel, batch: object
    ) -> tuple[Any, Mapping[str, Any]]:
        """Return the model's outputs, and any losses that it returns with them."""
        if self.mode != 'predict':
            return split_off_losses(
                per_sample(forward_in_mode(model, batch, self.mode))
            )
        return split_off_losses(getattr(model, f'{self.stage}_step')(batch))

    def _collect(self, eval_set: EvalSet, results: list[Any]) -> list[Any]:
        with error_context(title_of(eval_set.name)):
            keyed = eval_set.shard.keyed(results)
        device = self.collect_device or 'cpu'
        parts = dist.collect_results([keyed], dist.get_world_size(), device) or []
        ordered = sorted(itertools.chain(*parts), key=lambda pair: pair[0])
        return [result for _, result in ordered[: eval_set.shard.size]]


@contextmanager
def _collecting_on(device: str | None, evaluator: Evaluator | None) -> Iterator[None]:
    """Set the ``collect_device`` of each metric while the context is open.

    It is restored, since a hook may have borrowed the validation loop's metrics.
    """
    with ExitStack() as undo:
        if evaluator and device:
            for metric in evaluator.metrics:
                undo.enter_context(overriding(metric, collect_device=device))
        yield


def _score(eval_set: EvalSet, results: list[Any]) -> Metrics:
    if eval_set.evaluator is not None:
        return dict(eval_set.evaluator.evaluate(eval_set.shard.size))
    shared = [eval_set.score(results) if dist.is_main_process() else None]
    dist.broadcast_object_list(shared)
    if not isinstance(shared[0], Mapping):
        raise ConfigError(
            f'{title_of(eval_set.name)}: evaluate() returned {shared[0]!r}. Return a '
            'dict of metrics.'
        )
    return dict(shared[0])


def _means(scores: Sequence[Metrics]) -> Metrics:
    """Average each key that all sets report.

    A per-class key is averaged over the sets that report it.
    """
    means = {}
    for key in dict.fromkeys(key for metrics in scores for key in metrics):
        values = [as_scalar(metrics.get(key)) for metrics in scores]
        if None in values and not is_per_class(key):
            continue
        numbers = [value for value in values if value is not None]
        real_scores = [number for number in numbers if not is_no_score(key, number)]
        counted = real_scores or numbers
        if counted:
            means[key] = sum(counted) / len(counted)
    return means


def _merge(metrics: Metrics, more: Metrics, prefix: str, origin: str) -> None:
    for key, value in more.items():
        if f'{prefix}{key}' in metrics:
            raise ConfigError(
                f'{origin} gives a second result under the key {prefix + key!r}. '
                'Rename the set, or give one of the metrics a prefix.'
            )
        metrics[f'{prefix}{key}'] = value


@contextmanager
def precision(model: nn.Module, fp16: bool) -> Iterator[None]:
    """Run the context under autocast, if ``fp16`` or the model asks for it."""
    model_autocast = (
        model.autocast() if isinstance(model, ShardedModel) else nullcontext()
    )
    with autocast(enabled=fp16), model_autocast:
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put ``model`` in eval mode for the context, then restore each module's mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # for modules that do more in `train` than set a flag
        for module, training in modes:
            module.training = training


@contextmanager
def using_rank0_bn_statistics(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Use rank 0's BatchNorm statistics on every rank while the context is open.

    They are the statistics that a checkpoint holds.
    """
    modules = model.modules() if enabled and get_world_size() > 1 else ()
    norms = [module for module in modules if hasattr(module, 'running_mean')]
    buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
    originals = [buffer.clone() for buffer in buffers]
    try:
        for buffer in buffers:
            broadcast(buffer)
        yield
    finally:
        for buffer, values in zip(buffers, originals):
            buffer.copy_(values)
