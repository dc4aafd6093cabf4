"""Shows the results of ``OmniEvalHook``, in the log and in the vis backends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from ..compat.log_buffers import Gauge
from ..utils.errors import ConfigError
from ..utils.files import safe_name
from ..utils.tensors import scalars_of
from .class_scores import ClassScores
from .engine import EvalCallback, Metrics
from .history_hook import EvalHistoryHook
from .sets import EvalSet, find_method


class HookResults(dict):
    """Scalars for the vis backends that come from a hook, and not from a loop."""


class EvalReporter:
    """Logs results at once or, without ``flush_buffer``, with a training line."""

    def __init__(
        self, flush_buffer: bool, visualization_config: Mapping[str, Any] | None
    ) -> None:
        self._flush_buffer = flush_buffer
        self._visualization_config = visualization_config
        self._pending: tuple[Metrics, int, int, int] | None = None
        self._gauges: dict[str, Gauge] = {}

    def check(self, sets: Sequence[EvalSet]) -> None:
        """Refuse a ``visualization_config`` that nothing would use."""
        can_draw = any(find_method(eval_set.source, 'visualize') for eval_set in sets)
        if self._visualization_config and not can_draw:
            raise ConfigError(
                'visualization_config is given, but neither the dataset nor the loader '
                'has a visualize(results) method. Add one, or remove it.'
            )

    def callback(self, runner: Runner, prefix: str, step: int) -> EvalCallback:
        """Return the callback that takes an evaluation's pictures and class scores."""
        return _HookCallback(runner, self._visualization_config or {}, prefix, step)

    def report(
        self, runner: Runner, metrics: Metrics, epoch: int, iteration: int, step: int
    ) -> None:
        """Log ``metrics`` now, or queue them for the next training line."""
        self.flush(runner)
        self._pending = metrics, epoch, iteration, step
        if self._flush_buffer:
            self.flush(runner)
            return
        # The training line shows whatever the hub has under 'train/'.
        self._gauges = {
            f'train/{key}': Gauge(value) for key, value in scalars_of(metrics).items()
        }
        if self._gauges.keys() & runner.message_hub.log_scalars.keys():
            self._gauges = {}  # the training keys of that name must not be replaced
            self.flush(runner)
        runner.message_hub.log_scalars.update(self._gauges)

    def forget_what_was_logged(self, runner: Runner) -> None:
        """Remove the queued results, once a training line has shown them."""
        if any(gauge.was_read for gauge in self._gauges.values()):
            for key in self._gauges:
                del runner.message_hub.log_scalars[key]
            self._pending, self._gauges = None, {}

    def flush(self, runner: Runner) -> None:
        """Log the results that no training line has shown, on a line of their own."""
        self.forget_what_was_logged(runner)
        if self._pending is None:
            return
        metrics, epoch, iteration, step = self._pending
        self._pending = None
        for key in self._gauges:
            del runner.message_hub.log_scalars[key]
        self._gauges = {}
        scalars = scalars_of(metrics)
        digits = runner.log_processor.num_digits
        rounded = {
            key: f'{value:.{digits}f}'
            for key, value in scalars.items()
            if type(value) is float
        }
        shown = {**metrics, **scalars, **rounded}
        values = '  '.join(f'{key}: {value}' for key, value in shown.items())
        runner.logger.info(f'Eval [epoch {epoch}][iter {iteration}]  {values}')
        if runner.log_processor.log_with_hierarchy:
            scalars = {f'val/{key}': value for key, value in scalars.items()}
        runner.visualizer.add_scalars(
            HookResults(scalars), step=step, file_path=f'{runner.timestamp}.json'
        )


class _HookCallback(EvalCallback):
    def __init__(
        self, runner: Runner, config: Mapping[str, Any], prefix: str, step: int
    ) -> None:
        self._visualizer = runner.visualizer
        self._history = EvalHistoryHook.of(runner)
        self._config = config
        self._prefix = prefix
        self._step = step

    def take_class_scores(self, scores: ClassScores) -> None:
        self._history.class_scores.update(
            {self._prefix + k: v for k, v in scores.items()}
        )

    def wants_results(self, eval_set: EvalSet) -> bool:
        return find_method(eval_set.source, 'visualize') is not None

    def take_results(self, eval_set: EvalSet, results: list[Any]) -> None:
        pictures = find_method(eval_set.source, 'visualize')(results, **self._config)
        prefix = self._prefix + eval_set.prefix
        show_pictures(self._visualizer, pictures, prefix, self._step)


def show_pictures(
    visualizer: Visualizer, pictures: object, prefix: str, step: int
) -> None:
    """Add ``pictures`` to ``visualizer``.

    They are a dict by name, a list, or ``dict(images, img_metas)``.
    """
    used: set[str] = set()
    for number, (name, picture) in enumerate(_by_name(pictures)):
        safe = safe_name(f'{prefix}{name}')  # the local backend makes a file of it
        safe = f'{safe}_{number}' if safe in used else safe
        used.add(safe)
        visualizer.add_image(safe, _as_rgb(picture, name), step)


def _by_name(pictures: Any) -> list[tuple[Any, Any]]:
    if pictures is None:
        return []
    if not isinstance(pictures, Mapping):
        single = getattr(pictures, 'ndim', None) in (2, 3)
        return list(enumerate([pictures] if single else pictures))
    if not isinstance(pictures.get('images'), (list, tuple)):
        return list(pictures.items())
    metas = dict(enumerate(pictures.get('img_metas') or ()))
    return [
        (metas.get(number, {}).get('filename', number), picture)
        for number, picture in enumerate(pictures['images'])
    ]


def _as_rgb(picture: np.ndarray, name: object) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(picture))
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise ConfigError(
            f'visualize() gave picture {name!r} the shape {np.shape(picture)}. Give '
            '(height, width) or (height, width, 3).'
        )
    if pixels.dtype.kind not in ('u', 'i') and pixels.max() <= 1:
        pixels = pixels * 255
    return pixels.clip(0, 255).astype(np.uint8).repeat(3 // pixels.shape[2], axis=2)
