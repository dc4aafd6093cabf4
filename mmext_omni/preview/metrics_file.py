"""Reads validation results from a history file, a run's log, or a table."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import LogProcessor

from ..utils.errors import ConfigError, error_context
from ..utils.settings import Settings, type_name
from .metrics_csv import read_table


def read_metrics(
    path: str | os.PathLike[str], monitors: Sequence[str], cfg: Config | None = None
) -> list[Any]:
    """Read a file of results, in a form that ``DryLRLoop`` takes as ``metrics``.

    ``cfg`` is used for a run's log that has no config beside it.
    """
    if not Path(path).is_file():
        raise ConfigError(f'there is no metrics file at {os.fspath(path)!r}.')
    data = Path(path).read_bytes()
    text = data.decode(json.detect_encoding(data), errors='surrogateescape')
    monitors = list(dict.fromkeys(monitors))
    with error_context(os.fspath(path)):
        if text.lstrip().startswith('['):
            return json.loads(text)
        if not text.lstrip().startswith('{'):
            return read_table(text, monitors)
        lines = [json.loads(line) for line in text.splitlines() if line.strip()]
        if not is_run_log(lines):
            return lines
        dumped = Path(path).with_name('config.py')
        if dumped.is_file():
            cfg = Config.fromfile(dumped, import_custom_modules=False)
        return read_run_log(lines, monitors, cfg or Config())


def is_run_log(lines: Sequence[Settings]) -> bool:
    """Return whether ``LoggerHook`` wrote these lines."""
    keys = {key.rpartition('/')[2] for line in lines for key in line}
    return 'step' in keys and ('data_time' in keys or {'iter', 'lr'} <= keys)


def read_run_log(
    lines: Sequence[Settings], monitors: Sequence[str], cfg: Config
) -> list[dict[str, Any]]:
    """Return the validation results in the log of the run that ``cfg`` describes."""
    has_hierarchy = (cfg.get('log_processor') or {}).get('log_with_hierarchy')
    level = 'val/' if has_hierarchy else ''
    rows = [
        {key.removeprefix(level): value for key, value in line.items()}
        for line in lines
        if 'iter' not in line  # a training line has `iter`, and its own `loss`
    ]
    if any('data_time' in key for line in lines for key in line):
        rows = [row for row in rows if 'data_time' in row]  # not `OmniEvalHook`'s
    if not rows:
        raise ConfigError(
            'it holds no validation. Give the log of a run that has some.'
        )
    if type_name(cfg.get('val_cfg')) != 'OmniValLoop':
        for monitor in monitors:
            _undo_smoothing([row for row in rows if monitor in row], monitor, cfg)

    logger = (cfg.get('default_hooks') or {}).get('logger') or {}
    if not logger.get('log_metric_by_epoch', True):
        return [dict(iter=row['step'], metrics=row) for row in rows]
    if 'max_epochs' in (cfg.get('train_cfg') or ()):
        return [dict(epoch=row['step'], metrics=row) for row in rows]
    _refuse_resumed(cfg, 'gives its validations no iteration')
    return rows


def _undo_smoothing(rows: list[dict[str, Any]], key: str, cfg: Config) -> None:
    """Recover the raw values of ``key`` in ``rows``, in place.

    mmengine logs a key such as ``loss`` as the mean of its last results.
    """
    settings = cfg.get('log_processor') or {}
    default = LogProcessor()
    if not re.search(settings.get('mean_pattern', default.mean_pattern), key):
        return
    _refuse_resumed(cfg, f'averages {key!r} with earlier results')
    window = settings.get('window_size', default.window_size)
    results: list[float] = []
    for row in rows:
        earlier = results[max(len(results) - window + 1, 0) :]
        results.append(row[key] * (len(earlier) + 1) - sum(earlier))
        row[key] = float(f'{results[-1]:.11g}')  # so that equal results stay equal


def _refuse_resumed(cfg: Config, trouble: str) -> None:
    if cfg.get('resume'):
        raise ConfigError(
            f'it is the log of a resumed run, and {trouble}. Give the '
            'eval_history.jsonl of the work dir, or a CSV.'
        )
