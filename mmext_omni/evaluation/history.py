"""Keeps a run's evaluations in memory and in a file, and who reports each key."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list, master_only

from ..utils.errors import ConfigError
from ..utils.files import replacing
from ..utils.settings import Settings, to_builtin

HISTORY_FILE = 'eval_history.jsonl'
#: The origin of the results on the Runner's own validation sets.
VALIDATION = 'the validation loop'


class History:
    """The records of ``eval_history``."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        #: For each ``OmniEvalHook``, the iteration of its last evaluation.
        self.evaluated_at: dict[str, int] = {}
        #: Indices of the records taken from the file on resume. A repeat replaces them.
        self._adopted: list[int] = []
        #: The file last written, and how many of the records it holds.
        self._written: tuple[Path | None, int] = None, 0

    def state_dict(self) -> dict[str, Any]:
        return dict(records=self.records, evaluated_at=self.evaluated_at)

    def load_state_dict(self, state: Settings) -> None:
        self.records, self.evaluated_at = state['records'], state['evaluated_at']

    def add(
        self,
        epoch: int,
        iteration: int,
        metrics: Settings,
        by_class: Settings | None = None,
    ) -> None:
        """Record one evaluation."""
        record = dict(epoch=epoch, iter=iteration, metrics=_for_json(metrics))
        if by_class:
            record['classes'] = _for_json(by_class)
        for number in self._adopted:
            adopted = self.records[number]
            has_same_keys = adopted['metrics'].keys() == metrics.keys()
            if adopted['iter'] == iteration and has_same_keys:
                self._adopted.remove(number)
                self.records[number] = record
                self._written = None, 0
                return
        self.records.append(record)

    def take_over(self, path: Path, iteration: int, stamp: str, resumed: bool) -> None:
        """Rewind the file to ``iteration``, or set it aside if it is another run's."""
        shared = [self._read_beyond_records(path, stamp, resumed)]
        broadcast_object_list(shared)
        # Later records are about to be redone. Those that followed the checkpoint at
        # its own iteration may not be: a stock loop does not repeat its validation.
        beyond = [record for record in shared[0] if record['iter'] == iteration]
        self._adopted = [len(self.records) + n for n in range(len(beyond))]
        self.records = self.records + beyond
        self._written = None, 0
        self.write(path)

    @master_only
    def write(self, path: Path) -> None:
        """Write the records to ``path``, by appending if it has the earlier ones."""
        written_path, count = self._written
        if written_path == path and path.exists():
            with path.open('a', encoding='utf-8') as file:
                file.write(_as_json_lines(self.records[count:]))
        elif self.records or path.exists():
            with replacing(path) as draft:
                draft.write_text(_as_json_lines(self.records), encoding='utf-8')
        self._written = path, len(self.records)

    @master_only
    def _read_beyond_records(
        self, path: Path, stamp: str, resumed: bool
    ) -> list[dict[str, Any]]:
        """Return the file's records that follow those in memory.

        A file that is damaged, or another run's, is renamed to
        ``*.before_STAMP.jsonl``.
        """
        if not path.exists():
            return []
        lines = read_records(path)
        valid = list(filter(None, lines))
        known = _for_json(self.records, finite=True)
        is_from_this_run = resumed and valid[: len(known)] == known
        if lines and not (is_from_this_run and valid == lines):
            path.replace(path.with_name(f'{path.stem}.before_{stamp}.jsonl'))
        return valid[len(known) :] if is_from_this_run else []


def read_records(path: Path) -> list[dict[str, Any] | None]:
    """Read a history file, with ``None`` for each line that is damaged."""
    text = path.read_text(encoding='utf-8-sig', errors='replace')
    return [_parse_record(line) for line in text.split('\n') if line.strip()]


def _parse_record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except json.JSONDecodeError:
        return None
    is_valid = isinstance(record, dict) and {'iter', 'metrics'} <= record.keys()
    return record if is_valid else None


def _as_json_lines(records: list[dict[str, Any]]) -> str:
    strict = _for_json(records, finite=True)
    return ''.join(f'{json.dumps(record, ensure_ascii=False)}\n' for record in strict)


def _for_json(value: object, finite: bool = False) -> Any:
    """Return ``value`` in JSON's types.

    With ``finite``, NaN and infinity become ``None``.
    """
    value = to_builtin(value)
    if isinstance(value, Mapping):
        return {str(key): _for_json(item, finite) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_for_json(item, finite) for item in value]
    if isinstance(value, float):
        return None if finite and not math.isfinite(value) else value
    return value if isinstance(value, (int, str, type(None))) else str(value)


class KeyClaims:
    """Records which loop or hook reports each key, or family of keys."""

    def __init__(self) -> None:
        self._origins: dict[Hashable, str] = {}

    def claim(self, origin: str, keys: Iterable[Hashable]) -> None:
        """Reserve ``keys`` for the results of ``origin``."""
        for key in keys:
            owner = self._origins.setdefault(key, origin)
            if owner != origin:
                shown = repr(key)
                if isinstance(key, tuple):  # a family: a prefix and a metric's class
                    shown = f'{key[1]} under {key[0]}...'
                raise ConfigError(
                    f'{owner} and {origin} both report {shown}, which '
                    'puts two results under one key. Give the set a name of its own, '
                    'or the metric a prefix.'
                )
