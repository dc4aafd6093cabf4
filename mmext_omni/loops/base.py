"""The order of epochs, hooks and validations, for training and for its preview."""

from __future__ import annotations

from contextlib import ExitStack

from mmengine.runner import EpochBasedTrainLoop, Runner

from ..checkpointing.lr_replay import replay_rate_formulas
from ..compat.loops import validation_is_due
from ..extension import OmniTrainLoop
from ..planning.plan import Plan
from ..utils.errors import ConfigError
from ..utils.settings import values_of


class BaseTrainLoop(OmniTrainLoop):
    """Goes through a run as the stock loops do. A subclass says what each part does."""

    _epoch: int
    _iter: int
    max_epochs: int
    max_iters: int
    stop_training: bool

    def __init__(
        self, runner: Runner, dataloader: object, **stock_args: object
    ) -> None:
        super().__init__(runner, dataloader, **stock_args)
        self.by_epoch = isinstance(self, EpochBasedTrainLoop)
        self.cleanup = ExitStack()

    def _run_epochs(self, validated_at: int) -> None:
        """Run all that comes between ``before_train`` and ``after_train``."""
        replay_rate_formulas(self.runner)
        # Checkpoints are written before the validation that follows them.
        catch_up = validated_at != self._iter
        if not self.by_epoch:
            self._call_hooks('before_train_epoch')
            if catch_up:
                self._validate_if_due()
            self._run_iterations(0, self.max_iters)
            self._call_hooks('after_train_epoch')
            return
        if catch_up and self._iter == self._epoch * len(self.dataloader):
            self._validate_if_due()
        while self._epoch < self.max_epochs and not self.stop_training:
            self.run_epoch()
            self._validate_if_due()

    def run_epoch(self) -> None:
        """Train to the end of the current epoch."""
        self._call_hooks('before_train_epoch')
        start = self._epoch * len(self.dataloader)
        self._run_iterations(start, start + len(self.dataloader))
        self._call_hooks('after_train_epoch')
        self._epoch += 1

    def _run_iterations(self, start: int, stop: int) -> None:
        """Run what is left of the epoch that spans iterations ``start`` to ``stop``."""
        while self._iter < stop and (self.by_epoch or not self.stop_training):
            self._run_iteration(self._iter - start, stop)
            self._iter += 1
            if not self.by_epoch:
                self._validate_if_due()

    def _validate_if_due(self) -> None:
        if self.validates and validation_is_due(self):
            self._validate()

    def _call_hooks(self, stage: str) -> None:
        raise NotImplementedError

    def _run_iteration(self, batch_idx: int, epoch_end: int) -> None:
        raise NotImplementedError

    def _validate(self) -> None:
        raise NotImplementedError


def loader_length(plan: Plan, runner: Runner, max_iters: int | None) -> int:
    """Return ``len(runner.train_dataloader)``.

    ``max_iters`` is ``None`` in the epoch loop.
    """
    if plan.epoch_length is not None:
        return plan.epoch_length
    if max_iters is not None and not schedules_by_epoch(runner.param_schedulers):
        return max_iters
    needed_by = 'The epoch loop' if max_iters is None else 'convert_to_iter_based'
    names = [repr(n) for n, source in plan.sources.items() if not source.pass_length]
    raise ConfigError(
        f'{needed_by} needs the length of an epoch, but source {", ".join(names)} has '
        'no length. Set epoch_length in train_cfg.'
    )


def schedules_by_epoch(schedulers: object) -> bool:
    """Return whether any scheduler config turns epochs into iterations."""
    return any(values_of('convert_to_iter_based', schedulers))
