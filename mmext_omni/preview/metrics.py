"""Reads validation results from a history file, a run's log, or a table."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..errors import ConfigError, blame
from .run_log import is_run_log, read_run_log
from .table import read_table


def read_metrics(
    path: str | os.PathLike[str], monitors: Sequence[str], cfg: Config | None = None
) -> list[Any]:
    """The results in a file, in a form that ``DryLRLoop`` takes as ``metrics``.

    ``cfg`` stands for the config of a run whose log has none beside it.
    """
    if not Path(path).is_file():
        raise ConfigError(f'there is no metrics file at {os.fspath(path)!r}.')
    data = Path(path).read_bytes()
    text = data.decode(json.detect_encoding(data), errors='surrogateescape')
    monitors = list(dict.fromkeys(monitors))
    with blame(os.fspath(path)):
        if text.lstrip().startswith('['):
            return json.loads(text)
        if not text.lstrip().startswith('{'):
            return read_table(text, monitors)
        lines = [json.loads(line) for line in text.splitlines() if line.strip()]
        if not is_run_log(lines):
            return lines
        if (dumped := Path(path).with_name('config.py')).is_file():
            cfg = Config.fromfile(dumped, import_custom_modules=False)
        return read_run_log(lines, monitors, cfg or Config())
