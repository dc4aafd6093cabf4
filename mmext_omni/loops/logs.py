"""Logs each source's losses and progress, and the changes of the weights."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmengine.logging import HistoryBuffer, MessageHub

from ..compat.log_buffers import GrowingHistory, set_gauge
from ..loading.plan_loader import PlanLoader
from ..mixing.combine import LogVars, StepLogs, detach

_LINES_IN_A_ROW = 50


class TrainLogs:
    """Writes what a run's sources log, and keeps a long history cheap."""

    def __init__(self, hub: MessageHub, loader: PlanLoader) -> None:
        self._hub, self._loader = hub, loader
        plan = loader.plan
        self._has_several_sources = len(plan.sources) > 1
        self._unlabelled = plan.main.name if plan.mix.main_leads else None
        self._known_keys = 0

    def outputs(self, steps: Sequence[StepLogs]) -> LogVars | None:
        """Return the first step's values, and each source's means as ``key/source``."""
        if not self._has_several_sources:
            return steps[0].plain
        values: dict[str, list[Any]] = {}
        for step in steps:
            for source, log_vars in step.by_source:
                if source != self._unlabelled and log_vars:
                    for key, value in log_vars.items():
                        values.setdefault(f'{key}/{source}', []).append(detach(value))
        means = {k: v[0] if len(v) == 1 else sum(v) / len(v) for k, v in values.items()}
        return {**(steps[0].plain or {}), **means}

    def count(self, names: Iterable[str]) -> None:
        """Log how much of these sources has been consumed, and how fast they load."""
        plan = self._loader.plan
        if not (self._has_several_sources or plan.main.max_bad_samples):
            return
        for name in names:
            source, position = plan.sources[name], plan.cursor.positions[name]
            if self._has_several_sources:
                if source.global_batch or position.samples:
                    self._set_gauge(f'train/samples/{name}', position.samples)
                passes = position.in_passes(source.pass_length)
                self._set_gauge(f'train/passes/{name}', passes)
                if seconds := self._loader.load_times[name]:
                    mean = sum(seconds) / len(seconds)
                    self._set_gauge(f'train/load_time/{name}', round(mean, 6))
            if source.max_bad_samples:
                bad_rows = self._loader.bad_rows[name].rows
                self._set_gauge(f'train/bad_samples/{name}', len(bad_rows))

    def _set_gauge(self, key: str, value: float) -> None:
        set_gauge(self._hub, key, value)

    def adopt_new_keys(self) -> None:
        """Swap each new stock buffer for one whose updates stay fast."""
        scalars = self._hub.log_scalars
        if len(scalars) != self._known_keys:
            self._known_keys = len(scalars)
            for key, buffer in scalars.items():
                if type(buffer) is HistoryBuffer:
                    scalars[key] = GrowingHistory(buffer)


class WeightLines:
    """Logs the calls of ``set_weights``, but not each of an unbroken run of them."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._last_iteration = self._in_a_row = -1

    def add(self, first: int, shares: Mapping[str, float]) -> None:
        """Note that ``shares`` hold from iteration ``first``."""
        follows = 0 <= first - self._last_iteration <= 1
        self._in_a_row = self._in_a_row + 1 if follows else 0
        self._last_iteration = first
        is_thinned = self._in_a_row >= _LINES_IN_A_ROW
        if is_thinned and self._in_a_row % _LINES_IN_A_ROW:
            return
        listed = ', '.join(f'{name}: {share:.1%}' for name, share in shares.items())
        line = f'Source weights from iteration {first}: {listed}'
        if is_thinned:
            line += f' (set at each iteration; one in {_LINES_IN_A_ROW} is shown)'
        self._logger.info(line)
