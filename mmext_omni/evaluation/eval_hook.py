"""A hook that evaluates, logs and records, without any effect on training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, Runner

from ..compat.runner import ema_weights, find_ema_hook
from ..distributed.collectives import failing_together
from ..extension import when_training_ends
from ..labels.classes_hook import ClassesHook
from ..labels.config import check_stock_loop_is_right
from ..labels.entry import is_pairs
from ..sources.names import check_name
from ..sources.set_entries import RESERVED_NAMES
from ..utils.errors import ConfigError, check_choice, check_count, error_context
from ..utils.seeding import preserve_generators
from .checks import check_images_are_there
from .engine import EvalEngine, Metrics, eval_mode
from .history import VALIDATION
from .history_hook import EvalHistoryHook
from .hook_sets import build_hook_set, validation_key_families, validation_sets
from .reporter import EvalReporter
from .sets import EvalSet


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
        background: The class of the set's masks that means none of its others.
        absent: The model's classes that do not occur in the set, or ``'all'``.
        compete: ``'own'`` lets only the classes of a classification set compete.
        flush_buffer: Log at once. If ``False``, with the next training line.
        visualization_config: Arguments of the dataset's, or loader's, ``visualize``.
        compute_loss: Report the loss too, from a second forward pass.
        fp16: Run under autocast.
        broadcast_bn_buffer: Use rank 0's BatchNorm statistics on every rank.
        collect_device: Gather results through ``'cpu'`` files or the ``'gpu'``.
        eval_kwargs: Arguments of the dataset's ``evaluate``.
        **more_eval_kwargs: More arguments of the dataset's ``evaluate``.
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
        background: str | bool | None = None,
        absent: object = None,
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
        with error_context('OmniEvalHook'):
            if name is not None:
                check_name(name, RESERVED_NAMES)
            if interval is not None:
                check_count('interval', interval)
            check_choice('weights', weights, (None, 'ema', 'raw', 'both'))
            self._engine = EvalEngine(
                'val', mode, fp16, compute_loss, broadcast_bn_buffer, collect_device
            )
        self.dataloader = dataloader
        self.evaluator = evaluator
        self.name = name
        self.initial = initial
        self.interval = interval
        self.by_epoch = by_epoch
        self.weights = weights
        self.eval_kwargs = {**(eval_kwargs or {}), **more_eval_kwargs}
        if not (isinstance(labels, (str, Mapping, type(None))) or is_pairs(labels)):
            # Not a class map, so it is meant for the dataset's `evaluate`.
            self.eval_kwargs['labels'] = labels
            labels = None
        entry = dict(
            like=like,
            dataloader=dataloader,
            evaluator=evaluator,
            labels=labels,
            background=background,
            absent=absent,
            compete=compete,
        )
        self._entry = {key: value for key, value in entry.items() if value is not None}
        self._has_own_set = bool(self._entry.keys() - {'evaluator'})
        self._periodic = not initial or self._has_own_set or bool(interval or weights)
        self._reporter = EvalReporter(flush_buffer, visualization_config)
        self._sets: list[EvalSet] = []

    @property
    def own_sets(self) -> list[EvalSet]:
        """The hook's set, once training has begun, unless it scores the Runner's."""
        return self._sets if self._has_own_set else []

    def before_run(self, runner: Runner) -> None:
        self._history_hook = EvalHistoryHook.of(runner)
        self._classes_hook = ClassesHook.of(runner)

    def before_train(self, runner: Runner) -> None:
        self._history_hook.before_train(runner)  # in case this hook comes first
        # By name first, since a dumped config has `default_hooks` in another order.
        peers = [hook for hook in runner.hooks if isinstance(hook, OmniEvalHook)]
        number = [hook for hook in peers if hook.name == self.name].index(self) + 1
        self._key = f'{self.name or ""} {number}'
        self._id = f'OmniEvalHook {peers.index(self) + 1}'
        if self.name:
            self._id += f' ({self.name!r})'
        with error_context(self._id), preserve_generators(devices=True):
            self._set_up(runner)
        when_training_ends(runner, self._close)

        iteration = runner.iter
        if iteration == 0 and self.initial:
            self._evaluate(runner, 0, 0, initial=True)
        # A resumed checkpoint may have been written just before this hook's turn.
        elif not self._schedule.by_epoch:
            self._evaluate_if_due(
                runner, self._schedule.epochs_done(iteration), iteration
            )
        elif iteration == runner.epoch * len(runner.train_dataloader):
            self._evaluate_if_due(runner, runner.epoch, iteration)

    def before_train_iter(
        self, runner: Runner, *args: object, **kwargs: object
    ) -> None:
        self._reporter.forget_what_was_logged(runner)

    def after_train_iter(self, runner: Runner, *args: object, **kwargs: object) -> None:
        if not self._schedule.by_epoch:
            done = runner.iter + 1
            self._evaluate_if_due(runner, self._schedule.epochs_done(done), done)

    def after_train_epoch(self, runner: Runner) -> None:
        if self._schedule.by_epoch:
            self._evaluate_if_due(runner, runner.epoch + 1, runner.iter)

    def after_train(self, runner: Runner) -> None:
        if self._periodic and runner.iter:  # for a run that stopped early
            self._evaluate(runner, runner.epoch, runner.iter)
        self._reporter.flush(runner)
        self._close()

    def _set_up(self, runner: Runner) -> None:
        self._schedule = EvalInterval(runner, self.interval, self.by_epoch)
        self._ema = find_ema_hook(runner)
        if self.weights in ('ema', 'both') and self._ema is None:
            raise ConfigError(
                f"weights={self.weights!r} needs an EMAHook. Add one, or use 'raw'."
            )
        predicts = self._engine.mode == 'predict'
        self._origin, self._prefix = self._id, ''
        classes = self._classes_hook.classes
        if self._has_own_set:
            self._sets = [
                build_hook_set(
                    runner, self.name, self._entry, self.eval_kwargs, predicts, classes
                )
            ]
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
        self._engine.check(runner.model, self._sets)

        self._history_hook.claims.claim(VALIDATION, validation_key_families(runner))
        for eval_set in self._sets:
            families = [
                (self._prefix + prefix, kind)
                for prefix, kind in eval_set.key_families()
            ]
            self._history_hook.claims.claim(self._origin, families)

    def _evaluate_if_due(self, runner: Runner, epoch: int, iteration: int) -> None:
        if self._periodic and self._schedule.is_due(epoch, iteration):
            self._evaluate(runner, epoch, iteration)

    def _evaluate(
        self, runner: Runner, epoch: int, iteration: int, initial: bool = False
    ) -> None:
        if self._history_hook.history.evaluated_at.get(self._key) == iteration:
            return
        step = self._schedule.step(epoch, iteration)
        metrics = self._score(
            runner, step, self._prefix, ema=not initial and self.weights != 'raw'
        )
        if self.weights == 'both' and not initial:
            metrics.update(self._score(runner, step, f'raw/{self._prefix}', ema=False))
        self._history_hook.claims.claim(self._origin, metrics)
        self._history_hook.history.evaluated_at[self._key] = iteration
        self._history_hook.add(runner, epoch, iteration, metrics)
        self._reporter.report(runner, metrics, epoch, iteration, step)
        if not self._periodic:
            self._close()

    def _score(self, runner: Runner, step: int, prefix: str, ema: bool) -> Metrics:
        callback = self._reporter.callback(runner, prefix, step)
        with (
            preserve_generators(devices=True),
            eval_mode(runner.model),
            ema_weights(self._ema if ema else None),
        ):
            metrics = self._engine.run(runner.model, self._sets, callback)
        return {f'{prefix}{key}': value for key, value in metrics.items()}

    def _close(self) -> None:
        for eval_set in self._sets:
            eval_set.shard.close()


class EvalInterval:
    """An interval in epochs or iterations, whose default comes from the train loop."""

    def __init__(
        self, runner: Runner, interval: int | None, by_epoch: bool | None
    ) -> None:
        self._runner = runner
        self._has_epochs = isinstance(runner.train_loop, EpochBasedTrainLoop)
        if by_epoch and not self._has_epochs:
            raise ConfigError(
                'by_epoch=True, but the train loop has no epochs. Remove it.'
            )
        self.by_epoch = self._has_epochs if by_epoch is None else by_epoch
        if self._has_epochs:
            default = 1 if self.by_epoch else len(runner.train_dataloader)
        else:
            default = runner.val_interval
        self._interval = interval or default

    def epochs_done(self, iteration: int) -> int:
        """Count the epochs completed at ``iteration``, with any that ends there."""
        runner = self._runner
        if not self._has_epochs:
            return runner.epoch
        epoch_end = (runner.epoch + 1) * len(runner.train_dataloader)
        return runner.epoch + 1 if iteration == epoch_end else runner.epoch

    def step(self, epoch: int, iteration: int) -> int:
        """Return ``epoch`` or ``iteration``, whichever the interval counts."""
        return epoch if self.by_epoch else iteration

    def is_due(self, epoch: int, iteration: int) -> bool:
        """Return whether an interval, or the run, ends at this point."""
        ends_interval = self.step(epoch, iteration) % self._interval == 0
        return iteration > 0 and (ends_interval or iteration == self._runner.max_iters)
