"""What a run needs besides the wrapper, if its model is under ``OmniFSDP``."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from mmengine.hooks import EMAHook, Hook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from ..checkpointing.shard_loading import leaving_optimizer_unread
from ..compat.optim import is_spread_over_ranks
from ..compat.patching import overriding
from ..errors import CheckpointError, ConfigError
from ..mixing import AutoMix, Mix
from ..models.sharding.optimizer import follow_shards, hold_back_moments
from ..models.sharding.trial import check_steps_alike
from ..models.sharding.usage import checking_usage
from ..models.sharding.wrapper import OmniFSDP
from ..settings import type_name
from ..toolboxes.common.models import surround_bare_calls


class ShardingHook(Hook):
    """Registered by the Omni train loops, which call ``shard`` once all is loaded."""

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self._loading, self._evaluating = ExitStack(), ExitStack()

    def join(self, runner: Runner, mix: Mix) -> None:
        """Take part, if ``runner`` needs that, and refuse what cannot be sharded."""
        if not isinstance(runner.model, OmniFSDP):
            return
        if isinstance(mix, AutoMix):
            _refuse('AutoMix', 'Find the mix on a smaller model, and replay it')
        for hook in runner.hooks:
            if isinstance(hook, EMAHook):
                _refuse(f'{type_name(hook)}, which keeps a whole model', 'Remove it')
        runner.register_hook(self)

    def before_run(self, runner: Runner) -> None:
        if isinstance(wrapper := runner.optim_wrapper, OptimWrapperDict):
            _refuse('several optimizers', 'Use one, with paramwise_cfg')
        if is_spread_over_ranks(wrapper):
            _refuse(
                'ZeroRedundancyOptimizer', 'Use its inner optimizer, which it shards'
            )
        load = runner.load_checkpoint

        def load_on_host(filename: str, map_location: object = None, **kw: Any) -> Any:
            with leaving_optimizer_unread():
                hold_back_moments(checkpoint := load(filename, 'cpu', **kw))
            return checkpoint

        self._loading.enter_context(overriding(runner, 'load_checkpoint', load_on_host))

    def shard(self, runner: Runner) -> None:
        """The model, if it is to be, and its optimizer. A collective."""
        self._loading.close()
        model, wrapper = runner.model, runner.optim_wrapper
        if not isinstance(model, OmniFSDP) or not (successors := model.shard()):
            return
        check_steps_alike(wrapper.optimizer, model.mesh)
        follow_shards(wrapper, successors)
        wrapper.backward = checking_usage(wrapper.backward, model.module)
        for hook in runner.hooks:
            surround_bare_calls(hook, model.bare)

    def before_val_epoch(self, runner: Runner) -> None:
        self._evaluating.enter_context(runner.model.whole())

    def after_val_epoch(self, runner: Runner, metrics: object = None) -> None:
        self._evaluating.close()

    before_test_epoch, after_test_epoch = before_val_epoch, after_val_epoch

    def before_save_checkpoint(self, runner: Runner, checkpoint: object) -> None:
        if not runner.model.is_being_saved:
            raise CheckpointError(
                "under OmniFSDP, runner.save_checkpoint would save rank 0's share "
                'alone. Leave saving to the checkpoint hook.'
            )


def _refuse(what: str, way_out: str) -> None:
    raise ConfigError(f'OmniFSDP does not work with {what}. {way_out}.')
