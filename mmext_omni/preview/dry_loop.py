"""A train loop that steps the schedulers, and neither loads data nor runs a model."""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine.hooks import ParamSchedulerHook, RuntimeInfoHook
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn

from ..compat.optim import accumulation, monitored_keys, optimizers_of, schedulers_of
from ..compat.runner import given_dataloader, pretend_world_size, shared_seed
from ..labels.classes_hook import ClassesHook
from ..labels.config import RunConfig
from ..loops.base import BaseTrainLoop, loader_length, schedules_by_epoch
from ..sources.train_spec import TrainSpec
from ..utils.errors import ConfigError, check_choice, check_count, is_number
from ..utils.settings import type_name
from .assumed_metrics import AssumedMetrics
from .dry_sources import build_dry_plan

Group = dict[str, Any]
#: How to read each parameter that can be recorded from an optimizer's group.
PARAMETERS: dict[str, Callable[[Group], float]] = dict(
    lr=lambda group: group['lr'],
    momentum=lambda group: group.get('momentum', group.get('betas', [0])[0]),
    wd=lambda group: group.get('weight_decay', 0),
)
_PROGRESS_EVERY = 1024
#: An iteration takes 8 bytes for each group, and may step every scheduler.
MOST_ITERATIONS = 10**8


@LOOPS.register_module()
class DryLRLoop(BaseTrainLoop):
    """Stands in for a stock or Omni train loop, and records its schedule.

    Args:
        runner: The Runner.
        dataloader: ``train_dataloader``.
        omni: Whether to act as an Omni loop. By default, if ``loop_args`` has a key
            that only an Omni loop takes.
        dataset_size: Main's rows, or rows by source, in place of building datasets.
        ngpus: The world size to plan for. By default the Runner's.
        parameter: What to record: ``'lr'``, ``'momentum'`` or ``'wd'``.
        metrics: What validations report: a number or a dict for each, or the records
            of ``eval_history``.
        validates: Whether the run validates. By default, if the Runner does.
        hooks: Class names of the hooks that run, besides ``ParamSchedulerHook``.
        progress: Is called now and then with the iterations done, and their total.
        **loop_args: The arguments of the real train loop.

    Attributes:
        values: After ``run``, a row for each iteration and a column for each group.
        notes: What was left out or assumed.
    """

    loads_data = False

    def __new__(cls, *args: object, **options: object) -> DryLRLoop:
        # Hooks tell the two kinds of loop apart by their stock base class.
        kind = _DryEpochLoop if 'max_epochs' in options else _DryIterLoop
        return super().__new__(kind if cls is DryLRLoop else cls)

    def __init__(
        self,
        runner: Runner,
        dataloader: object,
        *,
        omni: bool | None = None,
        dataset_size: int | Mapping[str, int] | None = None,
        ngpus: int | None = None,
        parameter: str = 'lr',
        metrics: Sequence[Any] | None = None,
        validates: bool | None = None,
        hooks: Collection[str] = (),
        progress: Callable[[int, int], None] | None = None,
        **loop_args: Any,
    ) -> None:
        check_choice('parameter', parameter, PARAMETERS)
        if not {'max_epochs', 'max_iters'} & set(loop_args):
            raise ConfigError(
                'train_cfg has neither max_epochs nor max_iters. Add one.'
            )
        if ngpus is not None:
            pretend_world_size(runner, check_count('ngpus', ngpus))
        spec = TrainSpec.parse(loop_args)
        stock_args = TrainSpec.stock_arguments(loop_args)
        self.notes: list[str] = []
        needs_epoch_length = 'max_epochs' in stock_args
        needs_epoch_length |= schedules_by_epoch(runner.param_schedulers)
        if omni is None:
            omni = stock_args.keys() != loop_args.keys()
        # A preview's Runner has no model, and keeps the config in its place.
        config = getattr(runner.model, 'run_config', None) or RunConfig.of(runner)
        self.plan, self.origins, classes = build_dry_plan(
            runner,
            dataloader,
            self.notes,
            dataset_size,
            needs_epoch_length,
            config if omni else None,
            spec,
        )
        self.class_table = classes.table().as_text() if classes else ''
        if classes is not None:  # for a validation loop, which the Runner builds anyway
            ClassesHook.of(runner).classes = classes
        main = self.plan.main
        length = loader_length(self.plan, runner, stock_args.get('max_iters'))
        if not omni and main.pass_length:
            length = len(main.loader)  # not a pass, under an endless sampler
        loader = _EmptyLoader(length, main.dataset, main.batch_size)
        super().__init__(runner, loader, **stock_args)
        if self.max_iters > MOST_ITERATIONS:
            raise ConfigError(
                f'the run has {self.max_iters:,} iterations, and a preview takes up to '
                f'{MOST_ITERATIONS:,}. Check max_iters, or max_epochs, --dataset-size '
                'and --ngpus.'
            )

        has_validation = given_dataloader(runner, 'val') is not None
        self.validates = has_validation if validates is None else validates
        self._read = PARAMETERS[parameter]
        self._metrics = metrics
        self._hook_names = hooks
        self._progress = progress
        self._done = self._counted = self._steps = self.validated_at = 0

    @property
    def steps(self) -> int:
        # Counted only on request, since asking the mix would slow every iteration.
        for _ in range(self._counted, self._done):
            self._steps += len(self.plan.combination.split(next(self._choices)))
        self._counted = self._done
        return self._steps

    @property
    def iterations_done(self) -> int:
        return self._done

    @property
    def datasets(self) -> dict[str, Any]:
        """Each source's dataset by name, which may be no more than a length."""
        return {name: source.dataset for name, source in self.plan.sources.items()}

    def set_weights(self, weights: object) -> None:
        """Ignore a hook's new weights, and add a note that says so."""
        note = "Left out the hooks' calls of set_weights."
        if note not in self.notes:
            self.notes.append(note)

    def restart_workers(self) -> None:
        """Ignore a hook's request, since a dry run has no workers."""

    def run(self) -> nn.Module:
        """Go through the run, and fill ``values``."""
        self._prepare()
        with self.cleanup, warnings.catch_warnings():
            warnings.filterwarnings('ignore', 'Detected call of `scheduler.step')
            self._call_hooks('before_train')
            self._run_epochs(self.validated_at)
            self._call_hooks('after_train')
        self.values = np.frombuffer(self._recorded).reshape(-1, len(self.groups))
        self.notes += self._results.notes()
        return self.runner.model

    def _prepare(self) -> None:
        runner, wrapper = self.runner, self.runner.optim_wrapper
        self.plan.bind(self.max_iters, shared_seed(runner), accumulation(wrapper))
        self._choices = self.plan.mix.replay(0, self.max_iters)
        wrappers = optimizers_of(wrapper).values()
        self.groups = [group for w in wrappers for group in w.optimizer.param_groups]
        self._recorded = array('d')

        named = [hook for hook in runner.hooks if type_name(hook) in self._hook_names]
        # Other hooks may read the iteration from the message hub, which takes time.
        built_in = (
            (ParamSchedulerHook, RuntimeInfoHook) if named else ParamSchedulerHook
        )
        self._hooks = [h for h in runner.hooks if h in named or isinstance(h, built_in)]
        schedulers = schedulers_of(runner)
        monitors = monitored_keys([*schedulers, *named])
        bests = {
            scheduler.monitor: scheduler.best
            for scheduler in schedulers
            if getattr(scheduler, 'monitor', None)
            and is_number(getattr(scheduler, 'best', None))
            # Before any result, mmengine holds a finite stand-in for the worst there.
            and scheduler.best != getattr(scheduler, 'rule_worse', None)
        }
        self._results = AssumedMetrics(self._metrics, monitors, self.by_epoch, bests)
        self.validates = self.validates and bool(monitors or named)
        self._constant_within_epoch = (
            all(type(hook) is ParamSchedulerHook for hook in self._hooks)
            and all(scheduler.by_epoch for scheduler in schedulers)
            and (self.by_epoch or not self.validates)
        )

    def _run_iterations(self, start: int, stop: int) -> None:
        if not self._constant_within_epoch:
            return super()._run_iterations(start, stop)
        row = array('d', map(self._read, self.groups))
        self._recorded.extend(row * (stop - self._iter))
        self._iter = self._done = stop

    def _run_iteration(self, batch_idx: int, epoch_end: int) -> None:
        runner = self.runner
        for hook in self._hooks:
            hook.before_train_iter(runner, batch_idx=batch_idx, data_batch=None)
        self._recorded.extend(map(self._read, self.groups))
        self._done = self._iter + 1
        for hook in self._hooks:
            hook.after_train_iter(
                runner, batch_idx=batch_idx, data_batch=None, outputs={}
            )
        if self._progress and self._done % _PROGRESS_EVERY == 0:
            self._progress(self._done, self.max_iters)

    def _validate(self) -> None:
        metrics = self._results.after(self._epoch, self._iter)
        if metrics is None:
            return
        self._call_hooks('before_val')
        self._call_hooks('before_val_epoch')
        self._call_hooks('after_val_epoch', metrics=metrics)
        self._call_hooks('after_val')

    def _call_hooks(self, stage: str, **arguments: object) -> None:
        for hook in self._hooks:
            getattr(hook, stage)(self.runner, **arguments)


class _DryEpochLoop(DryLRLoop, EpochBasedTrainLoop):
    pass


class _DryIterLoop(DryLRLoop, IterBasedTrainLoop):
    pass


@dataclass
class _EmptyLoader:
    """Stands in for ``runner.train_dataloader`` in a dry run."""

    length: int
    dataset: object
    batch_size: int | None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[object]:
        return iter(())
