"""Every evaluation of a run, in memory and in a file."""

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
        #: Which records came from the file on resume, and give way if redone.
        self._adopted: list[int] = []
        #: The file that holds the first so many records as they are.
        self._written: tuple[Path | None, int] = None, 0

    def state_dict(self) -> dict[str, Any]:
        return dict(records=self.records, evaluated_at=self.evaluated_at)

    def load_state_dict(self, state: Settings) -> None:
        self.records, self.evaluated_at = state['records'], state['evaluated_at']

    def add(self, epoch: int, iteration: int, metrics: Settings) -> None:
        """Record one evaluation."""
        record = dict(epoch=epoch, iter=iteration, metrics=_for_json(metrics))
        for number in self._adopted:
            former = self.records[number]
            if (former['iter'], former['metrics'].keys()) == (
                iteration,
                metrics.keys(),
            ):
                self._adopted.remove(number)
                self.records[number], self._written = record, (None, 0)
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
        self.records, self._written = self.records + beyond, (None, 0)
        self.write(path)

    @master_only
    def write(self, path: Path) -> None:
        """Make ``path`` hold the records."""
        former, count = self._written
        if former == path and path.exists():
            with path.open('a', encoding='utf-8') as file:
                file.write(_text(self.records[count:]))
        elif self.records or path.exists():
            with replacing(path) as draft:
                draft.write_text(_text(self.records), encoding='utf-8')
        self._written = path, len(self.records)

    @master_only
    def _read_beyond_records(
        self, path: Path, stamp: str, resumed: bool
    ) -> list[dict[str, Any]]:
        if not path.exists():
            return []
        lines = read_records(path)
        whole, known = list(filter(None, lines)), _for_json(self.records, finite=True)
        is_this_runs = resumed and whole[: len(known)] == known
        if lines and not (is_this_runs and whole == lines):
            path.replace(path.with_name(f'{path.stem}.before_{stamp}.jsonl'))
        return whole[len(known) :] if is_this_runs else []


def read_records(path: Path) -> list[dict[str, Any] | None]:
    """With ``None`` for each line that a kill, or an editor, has spoilt."""
    text = path.read_text(encoding='utf-8-sig', errors='replace')
    return [_record_in(line) for line in text.split('\n') if line.strip()]


def _record_in(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except json.JSONDecodeError:
        return None
    is_whole = isinstance(record, dict) and {'iter', 'metrics'} <= record.keys()
    return record if is_whole else None


def _text(records: list[dict[str, Any]]) -> str:
    strict = _for_json(records, finite=True)
    return ''.join(f'{json.dumps(one, ensure_ascii=False)}\n' for one in strict)


def _for_json(value: object, finite: bool = False) -> Any:
    """``value`` in JSON's types; if ``finite``, with ``None`` for NaN and infinity."""
    value = to_builtin(value)
    if isinstance(value, Mapping):
        return {str(key): _for_json(item, finite) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_for_json(item, finite) for item in value]
    if isinstance(value, float):
        return None if finite and not math.isfinite(value) else value
    return value if isinstance(value, (int, str, type(None))) else str(value)


class KeyClaims:
    """Who reports which keys, or families of keys."""

    def __init__(self) -> None:
        self._origins: dict[Hashable, str] = {}

    def claim(self, origin: str, keys: Iterable[Hashable]) -> None:
        """Reserve ``keys`` for the results of ``origin``."""
        for key in keys:
            if (owner := self._origins.setdefault(key, origin)) != origin:
                family = isinstance(key, tuple) and f'{key[1]} under {key[0]}...'
                raise ConfigError(
                    f'{owner} and {origin} both report {family or repr(key)}, which '
                    'puts two results under one key. Give the set a name of its own, '
                    'or the metric a prefix.'
                )
