"""When ``OmniEvalHook`` is due."""

from __future__ import annotations

from mmengine.runner import EpochBasedTrainLoop, Runner

from ..errors import ConfigError


class Cadence:
    """An interval in epochs or iterations, with the train loop's own as the default."""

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
        """The epochs completed by ``iteration``, which may be ending one just now."""
        runner = self._runner
        if not self._has_epochs:
            return runner.epoch
        epoch_end = (runner.epoch + 1) * len(runner.train_dataloader)
        return runner.epoch + (iteration == epoch_end)

    def step(self, epoch: int, iteration: int) -> int:
        """Whichever of the two the interval counts."""
        return epoch if self.by_epoch else iteration

    def is_due(self, epoch: int, iteration: int) -> bool:
        """Whether an interval, or the run, ends with so many completed."""
        ends_interval = self.step(epoch, iteration) % self._interval == 0
        return iteration > 0 and (ends_interval or iteration == self._runner.max_iters)
