"""Evaluation that only observes: it logs and records, and steers nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ..compat.ema import ema_weights, find_ema_hook
from ..errors import ConfigError, blame, check_choice, check_count
from ..evaluation.cadence import Cadence
from ..evaluation.claims import VALIDATION
from ..evaluation.classes import check_stock_loop_is_right
from ..evaluation.model_state import eval_mode
from ..evaluation.observed import own_set, validation_key_families, validation_sets
from ..evaluation.presence import check_images_are_there
from ..evaluation.reporter import Reporter
from ..evaluation.routine import Metrics, Routine
from ..evaluation.sets import RESERVED_NAMES, EvalSet
from ..labels.entry import is_pairs
from ..ranks import failing_together
from ..seeding import preserve_generators
from ..sources.names import check_name
from .classes import ClassesHook
from .history import EvalHistoryHook
from .planned_loop import when_training_ends


@HOOKS.register_module()
class OmniEvalHook(Hook):
    """Evaluates before training or during it, and leaves training as it would be.

    Args:
        dataloader: A dict, a DataLoader or any iterable. By default, the
            Runner's validation sets.
        evaluator: By default the dataset's ``evaluate``, the loader's, or else a
            fresh ``val_evaluator``.
        name: Prefixes the metrics.
        initial: Also evaluate the raw weights before training. With no
            ``dataloader``, ``interval`` or ``weights``, do only that.
        interval: Defaults to 1 epoch, or else to ``val_interval`` iterations.
        by_epoch: What ``interval`` counts. Defaults to what the train loop counts.
        mode: The model's forward mode.
        weights: ``'ema'``, ``'raw'`` or ``'both'``. Defaults to the EMA, if any.
        like: Start from a copy of a validation set, or of a config file's.
        labels: How the set's classes map to those that the model is trained in.
        compete: ``'own'`` lets only the classes of a classification set compete.
        flush_buffer: Log at once. If ``False``, with the next training line.
        visualization_config: Arguments of the dataset's, or loader's, ``visualize``.
        compute_loss: Report the loss too, from a second forward pass.
        fp16: Run under autocast.
        broadcast_bn_buffer: Use rank 0's BatchNorm statistics on every rank.
        collect_device: Gather results through ``'cpu'`` files or the ``'gpu'``.
        eval_kwargs: Arguments of the dataset's ``evaluate``.
        **more_eval_kwargs: More of those.
    """

    # After the EMA's update, and before the checkpoint.
    priority = 'LOW'

    def __init__(
        self,
        dataloader: object = None,
        evaluator: object = None,
        name: str | None = None,
        initial: bool = False,
        interval: int | None = None,
        by_epoch: bool | None = None,
        mode: str = 'predict',
        weights: str | None = None,
        *,
        like: str | None = None,
        labels: object = None,
        compete: str | None = None,
        flush_buffer: bool = True,
        visualization_config: Mapping[str, Any] | None = None,
        compute_loss: bool = False,
        fp16: bool = False,
        broadcast_bn_buffer: bool = True,
        collect_device: str | None = None,
        eval_kwargs: Mapping[str, Any] | None = None,
        **more_eval_kwargs: object,
    ) -> None:
        with blame('OmniEvalHook'):
            if name is not None:
                check_name(name, RESERVED_NAMES)
            if interval is not None:
                check_count('interval', interval)
            check_choice('weights', weights, (None, 'ema', 'raw', 'both'))
            self._routine = Routine(
                'val', mode, fp16, compute_loss, broadcast_bn_buffer, collect_device
            )
        self.dataloader, self.evaluator, self.name = dataloader, evaluator, name
        self.initial, self.interval, self.by_epoch = initial, interval, by_epoch
        self.weights = weights
        self.eval_kwargs = {**(eval_kwargs or {}), **more_eval_kwargs}
        if not (isinstance(labels, (str, Mapping, type(None))) or is_pairs(labels)):
            self.eval_kwargs['labels'], labels = labels, None  # which `evaluate` takes
        given = dict(
            like=like,
            dataloader=dataloader,
            evaluator=evaluator,
            labels=labels,
            compete=compete,
        )
        self._entry = {key: value for key, value in given.items() if value is not None}
        self._has_own_set = bool(self._entry.keys() - {'evaluator'})
        self._periodic = not initial or self._has_own_set or bool(interval or weights)
        self._reporter = Reporter(flush_buffer, visualization_config)
        self._sets: list[EvalSet] = []

    def before_run(self, runner: Runner) -> None:
        self._recorder = EvalHistoryHook.of(runner)
        self._class_keeper = ClassesHook.of(runner)

    def before_train(self, runner: Runner) -> None:
        self._recorder.before_train(runner)  # in case this hook comes first
        # By name first, since a dumped config has `default_hooks` in another order.
        peers = [hook for hook in runner.hooks if isinstance(hook, OmniEvalHook)]
        number = [hook for hook in peers if hook.name == self.name].index(self) + 1
        self._key = f'{self.name or ""} {number}'
        self._id = f'OmniEvalHook {peers.index(self) + 1}'
        self._id += f' ({self.name!r})' if self.name else ''
        with blame(self._id), preserve_generators(devices=True):
            self._set_up(runner)
        when_training_ends(runner, self._close)

        cadence, iteration = self._cadence, runner.iter
        if iteration == 0 and self.initial:
            self._evaluate(runner, 0, 0, initial=True)
        # A resumed checkpoint may have been written just before this hook's turn.
        elif not cadence.by_epoch:
            self._evaluate_if_due(runner, cadence.epochs_done(iteration), iteration)
        elif iteration == runner.epoch * len(runner.train_dataloader):
            self._evaluate_if_due(runner, runner.epoch, iteration)

    def before_train_iter(self, runner: Runner, *args: object, **kw: object) -> None:
        self._reporter.forget_what_was_logged(runner)

    def after_train_iter(self, runner: Runner, *args: object, **kw: object) -> None:
        if not self._cadence.by_epoch:
            done = runner.iter + 1
            self._evaluate_if_due(runner, self._cadence.epochs_done(done), done)

    def after_train_epoch(self, runner: Runner) -> None:
        if self._cadence.by_epoch:
            self._evaluate_if_due(runner, runner.epoch + 1, runner.iter)

    def after_train(self, runner: Runner) -> None:
        if self._periodic and runner.iter:  # for a run that stopped early
            self._evaluate(runner, runner.epoch, runner.iter)
        self._reporter.flush(runner)
        self._close()

    def _set_up(self, runner: Runner) -> None:
        self._cadence = Cadence(runner, self.interval, self.by_epoch)
        self._ema = find_ema_hook(runner)
        if self.weights in ('ema', 'both') and self._ema is None:
            raise ConfigError(
                f"weights={self.weights!r} needs an EMAHook. Add one, or use 'raw'."
            )
        predicts = self._routine.mode == 'predict'
        self._origin, self._prefix = self._id, ''
        classes = self._class_keeper.classes
        if self._has_own_set:
            settings = self.name, self._entry, self.eval_kwargs
            self._sets = [own_set(runner, *settings, predicts, classes)]
            with failing_together():
                check_images_are_there(self._sets[0].source.dataset)
        else:
            check_stock_loop_is_right(runner, classes)
            self._sets = validation_sets(runner, self.evaluator, self.eval_kwargs)
            if self.name is not None:
                self._prefix = f'{self.name}/'
            elif predicts and not (self.weights == 'raw' and self._ema):
                self._origin = VALIDATION  # the same results, so the same keys are fine
        self._reporter.check(self._sets)
        self._routine.check(runner.model, self._sets)

        self._recorder.claims.claim(VALIDATION, validation_key_families(runner))
        for eval_set in self._sets:
            families = [(self._prefix + p, kind) for p, kind in eval_set.key_families()]
            self._recorder.claims.claim(self._origin, families)

    def _evaluate_if_due(self, runner: Runner, epoch: int, iteration: int) -> None:
        if self._periodic and self._cadence.is_due(epoch, iteration):
            self._evaluate(runner, epoch, iteration)

    def _evaluate(
        self, runner: Runner, epoch: int, iteration: int, initial: bool = False
    ) -> None:
        if self._recorder.history.evaluated_at.get(self._key) == iteration:
            return
        step = self._cadence.step(epoch, iteration)
        metrics = self._score(
            runner, step, self._prefix, ema=not initial and self.weights != 'raw'
        )
        if self.weights == 'both' and not initial:
            metrics.update(self._score(runner, step, f'raw/{self._prefix}', ema=False))
        self._recorder.claims.claim(self._origin, metrics)
        self._recorder.history.evaluated_at[self._key] = iteration
        self._recorder.add(runner, epoch, iteration, metrics)
        self._reporter.report(runner, metrics, epoch, iteration, step)
        if not self._periodic:
            self._close()

    def _score(self, runner: Runner, step: int, prefix: str, ema: bool) -> Metrics:
        watcher = self._reporter.watcher(runner, prefix, step)
        with (
            preserve_generators(devices=True),
            eval_mode(runner.model),
            ema_weights(self._ema if ema else None),
        ):
            metrics = self._routine.run(runner.model, self._sets, watcher)
        return {f'{prefix}{key}': value for key, value in metrics.items()}

    def _close(self) -> None:
        for eval_set in self._sets:
            eval_set.portion.close()
