"""The hook that loads, shards and gathers a model under ``OmniFSDP``."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mmengine.hooks import EMAHook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from ..compat.optim import is_spread_over_ranks
from ..compat.runner import is_training
from ..extension import LoopExtension, RunnerHook
from ..mixing import Mix
from ..sources.train_spec import TrainSpec
from ..state.shards import leaving_optimizer_unread
from ..toolboxes.common.hooks import bare_model_call
from ..utils.errors import CheckpointError, ConfigError
from ..utils.patching import intercepting
from ..utils.settings import type_name
from .optimizer import follow_shards, hold_back_moments
from .optimizer_trial import check_steps_alike
from .step_checks import UsageCheck


class ShardingHook(RunnerHook, LoopExtension):
    """Shards the model once it is loaded, and gathers it for each evaluation."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._loading, self._evaluating = ExitStack(), ExitStack()

    def on_build(self, spec: TrainSpec, mix: Mix) -> None:
        if mix.needs_gradients:
            _refuse(type_name(mix), 'Find the mix on a smaller model, and replay it')
        for hook in self.runner.hooks:
            if isinstance(hook, EMAHook):
                _refuse(f'{type_name(hook)}, which keeps a whole model', 'Remove it')

    def before_run(self, runner: Runner) -> None:
        if not is_training(runner):
            return
        wrapper = runner.optim_wrapper
        if isinstance(wrapper, OptimWrapperDict):
            _refuse('several optimizers', 'Use one, with paramwise_cfg')
        if is_spread_over_ranks(wrapper):
            _refuse(
                'ZeroRedundancyOptimizer', 'Use its inner optimizer, which it shards'
            )
        self._loading.enter_context(
            intercepting(runner, 'load_checkpoint', _load_on_host)
        )

    def on_loaded(self, cleanup: ExitStack) -> None:
        """Shard the model and its optimizer. A collective."""
        self._loading.close()
        model, wrapper = self.runner.model, self.runner.optim_wrapper
        if not model.is_sharded:
            successors = model.shard()
            check_steps_alike(wrapper.optimizer, model.mesh)
            follow_shards(wrapper, successors)
        cleanup.enter_context(
            intercepting(wrapper, 'backward', UsageCheck(model.module))
        )
        for hook in self.runner.hooks:
            if method := bare_model_call(hook):
                cleanup.enter_context(intercepting(hook, method, self._call_gathered))

    def _call_gathered(
        self, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        with self.runner.model.as_plain_model():
            return method(*args, **kwargs)

    def before_val_epoch(self, runner: Runner) -> None:
        self._evaluating.enter_context(runner.model.gathered())

    def after_val_epoch(self, runner: Runner, metrics: object = None) -> None:
        self._evaluating.close()

    before_test_epoch, after_test_epoch = before_val_epoch, after_val_epoch

    def before_save_checkpoint(self, runner: Runner, checkpoint: object) -> None:
        if runner.model.is_sharded and not runner.model.is_being_saved:
            raise CheckpointError(
                "under OmniFSDP, runner.save_checkpoint would save rank 0's share "
                'alone. Leave saving to the checkpoint hook.'
            )


def _load_on_host(
    load: Callable[..., Any], filename: str, map_location: object = None, **options: Any
) -> Any:
    """Load a checkpoint onto the CPU, so that no device holds the whole optimizer."""
    with leaving_optimizer_unread():
        checkpoint = load(filename, 'cpu', **options)
    hold_back_moments(checkpoint)
    return checkpoint


def _refuse(what: str, way_out: str) -> None:
    raise ConfigError(f'OmniFSDP does not work with {what}. {way_out}.')
