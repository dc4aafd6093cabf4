"""Runs a model over evaluation sets, for the loops and for the hook alike."""

from __future__ import annotations

import itertools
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
from ..utils.errors import ConfigError, add_note, check_choice, error_context
from ..utils.patching import overriding
from ..utils.tensors import as_scalar
from .losses import Losses, forward_in_mode
from .outputs import LossMeans, per_sample, split_off_losses, to_keep
from .sets import EvalSet

Metrics = dict[str, Any]


class EvalCallback:
    """Is told how an evaluation proceeds. This one does nothing about it."""

    def evaluating(self, eval_set: EvalSet) -> AbstractContextManager[None]:
        """Is in effect while a set is evaluated."""
        return nullcontext()

    def before_batch(self, batch: object) -> None:
        """Before the model sees ``batch``."""

    def after_batch(self, batch: object, outputs: object) -> None:
        """After ``outputs`` have been scored."""

    def wants_results(self, eval_set: EvalSet) -> bool:
        """Whether to call ``take_results``, at the cost of keeping them all."""
        return False

    def take_results(self, eval_set: EvalSet, results: list[Any]) -> None:
        """On rank 0, with a result for each sample, in dataset order."""


@dataclass(frozen=True)
class EvalEngine:
    """How to evaluate.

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
        for eval_set in sets if self.compute_loss else ():
            with error_context(title_of(eval_set.name)):
                Losses(model_for(model, eval_set.name), eval_set.source.dataset)

    def branches(self, model: BaseModel, eval_set: EvalSet) -> Sequence[str]:
        """Those of the set's model that are scored one by one."""
        is_validation = (self.stage, self.mode) == ('val', 'predict')
        return branches_of(model_for(model, eval_set.name)) if is_validation else ()

    def run(
        self, model: BaseModel, sets: Sequence[EvalSet], callback: EvalCallback
    ) -> Metrics:
        """Every set's metrics, and their means. The model must be in eval mode."""
        scores = []
        with (
            torch.no_grad(),
            gathered(model),
            first_ranks_statistics(model, self.broadcast_bn_buffer),
        ):
            for eval_set in sets:
                with (
                    using_source(eval_set.name),
                    callback.evaluating(eval_set),
                    eval_set.being_scored(),
                ):
                    scores.append(self._run_branches(model, eval_set, callback))
        metrics: Metrics = {}
        for eval_set, own in zip(sets, scores):
            _merge(metrics, own, eval_set.prefix, title_of(eval_set.name))
        if len(sets) > 1:
            _merge(metrics, _means(scores), 'mean/', 'the mean over the sets')
        return metrics

    def _run_branches(
        self, model: BaseModel, eval_set: EvalSet, callback: EvalCallback
    ) -> Metrics:
        """A model with branches reports each, and its usual one under plain keys."""
        if not (branches := self.branches(model, eval_set)):
            return self._run_set(model, eval_set, callback)
        scores, own_model = {}, model_for(model, eval_set.name)
        for branch in branches:
            with predicting_on(own_model, branch):
                scores[branch] = self._run_set(model, eval_set, callback)
        named = {f'{b}/{k}': v for b, own in scores.items() for k, v in own.items()}
        return {**scores[default_branch(own_model)], **named}

    def _run_set(
        self, model: BaseModel, eval_set: EvalSet, callback: EvalCallback
    ) -> Metrics:
        evaluator, shown = eval_set.evaluator, callback.wants_results(eval_set)
        for metric in evaluator.metrics if evaluator else ():
            getattr(metric, 'results', []).clear()  # what a failed evaluation left
        results: list[Any] = []
        computed, returned = LossMeans(), LossMeans()
        loss = Losses(model, eval_set.source.dataset) if self.compute_loss else None

        for number, batch in enumerate(map(eval_set.for_model, eval_set.shard)):
            callback.before_batch(batch)
            try:
                with precision(model, self.fp16):
                    losses = loss.of(batch) if loss else {}
                    outputs, own_losses = self._forward(model, batch)
            except Exception as error:
                rows = eval_set.shard.describe(number)
                add_note(error, f'This happened in {title_of(eval_set.name)}, {rows}.')
                raise
            if losses or own_losses:
                computed.add(losses, samples := len(per_sample(outputs)))
                returned.add(own_losses, samples)
            scored = eval_set.for_metric(outputs) if self.mode == 'predict' else outputs
            if evaluator is not None:
                evaluator.process(data_samples=scored, data_batch=batch)
            if evaluator is None or shown:
                results += to_keep(scored)
            callback.after_batch(batch, outputs)
        if loss:
            with precision(model, self.fp16):
                loss.join_remaining_collectives()
        with error_context(title_of(eval_set.name)):
            eval_set.shard.check_was_read()

        if evaluator is None or shown:
            results = self._collect(eval_set, results)
        try:
            with _collecting_on(self.collect_device, evaluator):
                metrics = _score(eval_set, results)
        except Exception as error:
            add_note(error, f'This happened in scoring {title_of(eval_set.name)}.')
            raise
        if shown and dist.is_main_process():
            callback.take_results(eval_set, results)
        own = returned.gather()
        if own:
            own[f'{self.stage}_loss'] = sum(own[key] for key in own if 'loss' in key)
        own.update(computed.gather())
        _merge(metrics, own, '', f'the loss of {title_of(eval_set.name)}')
        return metrics

    def _forward(
        self, model: BaseModel, batch: object
    ) -> tuple[Any, Mapping[str, Any]]:
        """The outputs, and any losses that the model returns with them."""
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
    """Only inside, since a hook may have borrowed the validation loop's metrics."""
    with ExitStack() as undo:
        for metric in evaluator.metrics if evaluator and device else ():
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
    """Average each key that all sets have, and a class over those that have it."""
    means = {}
    for key in dict.fromkeys(key for own in scores for key in own):
        values = [as_scalar(own.get(key)) for own in scores]
        if None not in values or is_per_class(key):
            numbers = [one for one in values if one is not None]
            if (
                counted := [one for one in numbers if not is_no_score(key, one)]
                or numbers
            ):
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
    """Autocast inside, if it is asked for or the model needs it."""
    own = model.autocast() if isinstance(model, ShardedModel) else nullcontext()
    with autocast(enabled=fp16), own:
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Be in eval mode inside. Afterwards each module, frozen or not, is as before."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # for modules that do more in `train` than set a flag
        for module, training in modes:
            module.training = training


@contextmanager
def first_ranks_statistics(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Use rank 0's BatchNorm statistics inside: they are what a checkpoint holds."""
    modules = model.modules() if enabled and get_world_size() > 1 else ()
    norms = [module for module in modules if hasattr(module, 'running_mean')]
    buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
    own = [buffer.clone() for buffer in buffers]
    try:
        for buffer in buffers:
            broadcast(buffer)
        yield
    finally:
        for buffer, values in zip(buffers, own):
            buffer.copy_(values)
