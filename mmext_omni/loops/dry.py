"""A train loop that steps the schedulers, and neither loads data nor runs a model."""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.hooks import ParamSchedulerHook, RuntimeInfoHook
from mmengine.optim import OptimWrapperDict
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn

from ..compat.loops import validation_is_due
from ..compat.optim import accumulation
from ..compat.runner import given_dataloader, pretend_world_size, shared_seed
from ..errors import ConfigError, check_choice, check_count
from .dry_metrics import PretendMetrics
from .dry_plan import build_dry_plan
from .planning import loader_length, schedules_by_epoch

Group = dict[str, Any]
#: How to read each parameter that can be recorded from an optimizer's group.
PARAMETERS: dict[str, Callable[[Group], float]] = dict(
    lr=lambda group: group['lr'],
    momentum=lambda group: group.get('momentum', group.get('betas', [0])[0]),
    wd=lambda group: group.get('weight_decay', 0),
)
_PLAN_KEYS = ('sources', 'mix', 'main_name', 'epoch_length')
_LOADING_KEYS = ('source_key', 'strict_resume', 'device_prefetch')
_PROGRESS_EVERY = 1024


@LOOPS.register_module()
class DryLRLoop(BaseLoop):
    """Stands in for a stock or Omni train loop, and records its schedule.

    Takes the arguments of the loop that it stands for, and these:

    Args:
        omni: Whether that is an Omni loop. By default, if it has Omni arguments.
        dataset_size: Main's rows, or rows by source, in place of building datasets.
        ngpus: The world size to plan for. By default the Runner's.
        parameter: What to record: ``'lr'``, ``'momentum'`` or ``'wd'``.
        metrics: What validations report: a number or a dict for each, or the records
            of ``eval_history``.
        validates: Whether the run validates. By default, if the Runner does.
        hooks: Class names of the hooks that run, besides the schedulers' own.
        progress: Is called now and then with the iterations done, and their total.

    Attributes:
        values: After ``run``, a row for each iteration and a column for each group.
        notes: What was left out or assumed.
    """

    _epoch: int
    _iter: int
    max_epochs: int
    max_iters: int
    stop_training: bool

    def __new__(cls, *args: Any, **options: Any) -> DryLRLoop:
        # Hooks tell the two kinds of loop apart by their stock base class.
        if cls is DryLRLoop:
            return super().__new__(
                _DryEpochLoop if 'max_epochs' in options else _DryIterLoop
            )
        return super().__new__(cls)

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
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
        plan_args = {key: loop_args.pop(key) for key in _PLAN_KEYS if key in loop_args}
        stock_args = {k: v for k, v in loop_args.items() if k not in _LOADING_KEYS}
        self.by_epoch = 'max_epochs' in stock_args
        self.notes: list[str] = []
        self.plan = build_dry_plan(
            runner,
            dataloader,
            self.notes,
            dataset_size=dataset_size,
            needs_epoch_length=self.by_epoch
            or schedules_by_epoch(runner.param_schedulers),
            **plan_args,
        )
        main = self.plan.main
        length = loader_length(self.plan, runner, stock_args.get('max_iters'))
        if not (bool(plan_args) if omni is None else omni) and main.pass_length:
            length = len(main.loader)  # not a pass, under an endless sampler
        super().__init__(
            runner, _Length(length, main.dataset, main.batch_size), **stock_args
        )

        has_validation = given_dataloader(runner, 'val') is not None
        self._validates = has_validation if validates is None else validates
        self._read, self._metrics = PARAMETERS[parameter], metrics
        self._hook_names, self._progress = hooks, progress

    def set_weights(self, weights: Any) -> None:
        """Accepted, so that hooks can call it, and noted as left out."""
        if (note := "Left out the hooks' calls of set_weights.") not in self.notes:
            self.notes.append(note)

    def restart_workers(self) -> None:
        """Accepted, so that hooks can call it. There are none."""

    def run(self) -> nn.Module:
        """Go through the run, and fill ``values``."""
        self._prepare()
        with warnings.catch_warnings():
            warnings.filterwarnings('ignore', 'Detected call of `scheduler.step')
            self._call('before_train')
            for _ in range(self.max_epochs):
                if self.stop_training:
                    break
                self._call('before_train_epoch')
                self._run_iterations(
                    len(self.dataloader) if self.by_epoch else self.max_iters
                )
                self._call('after_train_epoch')
                if self.by_epoch:
                    self._epoch += 1
                    self._validate_if_due()
            self._call('after_train')
        self.values = np.frombuffer(self._recorded).reshape(-1, len(self.groups))
        self.notes += self._results.notes()
        return self.runner.model

    def _prepare(self) -> None:
        runner = self.runner
        self.plan.bind(
            self.max_iters, shared_seed(runner), accumulation(runner.optim_wrapper)
        )
        self.groups = [
            group
            for wrapper in optimizers_of(runner.optim_wrapper).values()
            for group in wrapper.optimizer.param_groups
        ]
        self._recorded = array('d')

        named = [
            hook for hook in runner.hooks if type(hook).__name__ in self._hook_names
        ]
        # Other hooks may read the iteration from the message hub, which takes time.
        built_in = (
            (ParamSchedulerHook, RuntimeInfoHook) if named else ParamSchedulerHook
        )
        self._hooks = [h for h in runner.hooks if h in named or isinstance(h, built_in)]
        schedulers = runner.param_schedulers or []
        if isinstance(schedulers, dict):
            schedulers = [one for part in schedulers.values() for one in part]
        watchers = [w for w in (*schedulers, *named) if hasattr(w, 'monitor')]
        monitors = list(dict.fromkeys(watcher.monitor for watcher in watchers))
        self._results = PretendMetrics(self._metrics, monitors, self.by_epoch)
        self._validates = self._validates and bool(watchers or named)
        self._constant_within_epoch = (
            all(type(hook) is ParamSchedulerHook for hook in self._hooks)
            and all(scheduler.by_epoch for scheduler in schedulers)
            and (self.by_epoch or not self._validates)
        )

    def _run_iterations(self, count: int) -> None:
        record, read, groups = self._recorded.extend, self._read, self.groups
        if self._constant_within_epoch:
            record(array('d', map(read, groups)) * count)
            self._iter += count
            return
        runner, validates = self.runner, self._validates and not self.by_epoch
        before = [hook.before_train_iter for hook in self._hooks]
        after = [hook.after_train_iter for hook in self._hooks]
        for batch_idx in range(count):
            if self.stop_training and not self.by_epoch:
                return
            for call in before:
                call(runner, batch_idx=batch_idx, data_batch=None)
            record(map(read, groups))
            for call in after:
                call(runner, batch_idx=batch_idx, data_batch=None, outputs={})
            self._iter += 1
            if validates:
                self._validate_if_due()
            if self._progress and self._iter % _PROGRESS_EVERY == 0:
                self._progress(self._iter, self.max_iters)

    def _validate_if_due(self) -> None:
        if validation_is_due(self) and self._validates:
            self._call('before_val')
            self._call('before_val_epoch')
            self._call(
                'after_val_epoch', metrics=self._results.after(self._epoch, self._iter)
            )
            self._call('after_val')

    def _call(self, stage: str, **arguments: Any) -> None:
        for hook in self._hooks:
            getattr(hook, stage)(self.runner, **arguments)


class _DryEpochLoop(DryLRLoop, EpochBasedTrainLoop):
    pass


class _DryIterLoop(DryLRLoop, IterBasedTrainLoop):
    pass


class _Length:
    """``runner.train_dataloader`` in a dry run."""

    def __init__(self, length: int, dataset: Any, batch_size: int | None) -> None:
        self._length, self.dataset, self.batch_size = length, dataset, batch_size

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Any:
        return iter(())


def optimizers_of(wrapper: Any) -> dict[str, Any]:
    """The single wrappers in ``wrapper`` by name; ``''`` if it is one itself."""
    return (
        dict(wrapper.items())
        if isinstance(wrapper, OptimWrapperDict)
        else {'': wrapper}
    )
