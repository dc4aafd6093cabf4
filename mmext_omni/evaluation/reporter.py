"""Shows the results of ``OmniEvalHook``, in the log and in the vis backends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.runner import Runner

from ..compat.history import Gauge
from ..errors import ConfigError
from .outputs import scalars_of
from .pictures import show_pictures
from .routine import Metrics, Watcher
from .sets import EvalSet, find_method


class HookResults(dict):
    """A line for the vis backends that is from neither training nor validation."""


class Reporter:
    """Logs results at once or, without ``flush_buffer``, with a training line."""

    def __init__(
        self, flush_buffer: bool, visualization_config: Mapping[str, Any] | None
    ) -> None:
        self._flush_buffer = flush_buffer
        self._visualization_config = visualization_config
        self._waiting: tuple[Metrics, int, int, int] | None = None
        self._gauges: dict[str, Gauge] = {}

    def check(self, sets: Sequence[EvalSet]) -> None:
        """Refuse a ``visualization_config`` that nothing would use."""
        can_draw = any(find_method(one.source, 'visualize') for one in sets)
        if self._visualization_config and not can_draw:
            raise ConfigError(
                'visualization_config is given, but neither the dataset nor the loader '
                'has a visualize(results) method. Add one, or remove it.'
            )

    def watcher(self, runner: Runner, prefix: str, step: int) -> Watcher:
        """What draws the pictures of one evaluation."""
        return _Painter(runner, self._visualization_config or {}, prefix, step)

    def report(
        self, runner: Runner, metrics: Metrics, epoch: int, iteration: int, step: int
    ) -> None:
        """Show ``metrics``, now or soon."""
        self.flush(runner)
        self._waiting = metrics, epoch, iteration, step
        if self._flush_buffer:
            self.flush(runner)
            return
        # The training line shows whatever the hub has under 'train/'.
        self._gauges = {f'train/{k}': Gauge(v) for k, v in scalars_of(metrics).items()}
        if self._gauges.keys() & runner.message_hub.log_scalars.keys():
            self._gauges = {}  # the training keys of that name must not be replaced
            self.flush(runner)
        runner.message_hub.log_scalars.update(self._gauges)

    def forget_what_was_logged(self, runner: Runner) -> None:
        """Take results off the training lines, once one of those has shown them."""
        if any(gauge.was_read for gauge in self._gauges.values()):
            for key in self._gauges:
                del runner.message_hub.log_scalars[key]
            self._waiting, self._gauges = None, {}

    def flush(self, runner: Runner) -> None:
        """Give results that no training line has shown a line of their own."""
        self.forget_what_was_logged(runner)
        if self._waiting is None:
            return
        (metrics, epoch, iteration, step), self._waiting = self._waiting, None
        for key in self._gauges:
            del runner.message_hub.log_scalars[key]
        self._gauges = {}
        scalars, digits = scalars_of(metrics), runner.log_processor.num_digits
        rounded = {k: f'{v:.{digits}f}' for k, v in scalars.items() if type(v) is float}
        shown = {**metrics, **scalars, **rounded}
        values = '  '.join(f'{key}: {value}' for key, value in shown.items())
        runner.logger.info(f'Eval [epoch {epoch}][iter {iteration}]  {values}')
        if runner.log_processor.log_with_hierarchy:
            scalars = {f'val/{key}': value for key, value in scalars.items()}
        runner.visualizer.add_scalars(
            HookResults(scalars), step=step, file_path=f'{runner.timestamp}.json'
        )


class _Painter(Watcher):
    def __init__(
        self, runner: Runner, config: Mapping[str, Any], prefix: str, step: int
    ) -> None:
        self._visualizer = runner.visualizer
        self._config = config
        self._prefix = prefix
        self._step = step

    def wants_results(self, eval_set: EvalSet) -> bool:
        return find_method(eval_set.source, 'visualize') is not None

    def take_results(self, eval_set: EvalSet, results: list[Any]) -> None:
        pictures = find_method(eval_set.source, 'visualize')(results, **self._config)
        prefix = self._prefix + eval_set.prefix
        show_pictures(self._visualizer, pictures, prefix, self._step)
