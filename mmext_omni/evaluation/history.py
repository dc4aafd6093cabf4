"""Every evaluation of a run, in memory, in its checkpoints and in a file."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list, master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..errors import ConfigError
from ..files import replacing
from ..state import store_state, take_state

FILE_NAME = 'eval_history.jsonl'
#: The origin of the results on the Runner's own validation sets.
VALIDATION = 'the validation loop'


def eval_history(runner: Runner) -> list[dict[str, Any]]:
    """A ``dict(epoch, iter, metrics)`` for each evaluation so far, oldest first.

    ``epoch`` and ``iter`` count those completed. Test results are under ``test/``.
    """
    hooks = (hook for hook in runner.hooks if isinstance(hook, EvalHistoryHook))
    return [copy.deepcopy(record) for hook in hooks for record in hook.records]


class EvalHistoryHook(Hook):
    """Registered by the Omni loops and by ``OmniEvalHook``, once for a Runner."""

    # Before any hook can save a checkpoint that should hold the new record.
    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        #: For each ``OmniEvalHook``, the iteration of its last evaluation.
        self.evaluated_at: dict[str, int] = {}
        self._origins: dict[Hashable, str] = {}
        #: Which records came from the file on resume, and give way if redone.
        self._adopted: list[int] = []
        self._training = False
        self._loaded_progress = 0, 0

    @classmethod
    def of(cls, runner: Runner) -> EvalHistoryHook:
        """The history of ``runner``, which gets one if it has none."""
        found = next((hook for hook in runner.hooks if isinstance(hook, cls)), None)
        if found is None:
            runner.register_hook(found := cls())
        return found

    def claim(self, origin: str, keys: Iterable[Hashable]) -> None:
        """Reserve keys, or families of keys, for the results of ``origin``."""
        for key in keys:
            if (owner := self._origins.setdefault(key, origin)) != origin:
                what = (
                    f'{key[1]} under {key[0]}...'
                    if isinstance(key, tuple)
                    else repr(key)
                )
                raise ConfigError(
                    f'{owner} and {origin} both report {what}, which puts two results '
                    'under one key. Give the set a name of its own, or the metric a '
                    'prefix.'
                )

    def add(
        self, runner: Runner, epoch: int, iteration: int, metrics: Mapping[str, Any]
    ) -> None:
        """Record one evaluation."""
        record = dict(epoch=epoch, iter=iteration, metrics=_plain(metrics))
        for number in self._adopted:
            former = self.records[number]
            if (
                former['iter'] == iteration
                and former['metrics'].keys() == metrics.keys()
            ):
                self._adopted.remove(number)
                self.records[number] = record
                break
        else:
            self.records.append(record)
        # A lone validation or test must not touch the file of the run that it scores.
        self._write(
            Path(runner.work_dir if self._training else runner.log_dir, FILE_NAME)
        )

    def before_train(self, runner: Runner) -> None:
        if self._training:
            return
        self._training = True
        path = Path(runner.work_dir, FILE_NAME)
        if state := take_state(runner.message_hub, 'evaluation'):
            self.records, self.evaluated_at = state['records'], state['evaluated_at']
        shared = [self._read_beyond_records(path, runner.timestamp, state is not None)]
        broadcast_object_list(shared)
        # Later records are about to be redone. Those that followed the checkpoint at
        # its own iteration may not be: a stock loop does not repeat its validation.
        beyond = [record for record in shared[0] if record['iter'] == runner.iter]
        self._adopted = [len(self.records) + n for n in range(len(beyond))]
        self.records += beyond
        self._write(path)

    def after_val_epoch(
        self, runner: Runner, metrics: Mapping[str, Any] | None = None
    ) -> None:
        self.claim(VALIDATION, metrics or ())
        self.add(runner, *self._progress(runner), metrics or {})

    def after_test_epoch(
        self, runner: Runner, metrics: Mapping[str, Any] | None = None
    ) -> None:
        named = {f'test/{key}': value for key, value in (metrics or {}).items()}
        self.add(runner, *self._progress(runner), named)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        meta = checkpoint.get('meta', {})
        self._loaded_progress = meta.get('epoch', 0), meta.get('iter', 0)

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        state = dict(records=self.records, evaluated_at=self.evaluated_at)
        store_state(checkpoint, 'evaluation', state)

    def _progress(self, runner: Runner) -> tuple[int, int]:
        return (runner.epoch, runner.iter) if self._training else self._loaded_progress

    @master_only
    def _read_beyond_records(
        self, path: Path, timestamp: str, resumed: bool
    ) -> list[dict[str, Any]]:
        """What the file holds after our records. Another run's file is set aside."""
        text = path.read_text(encoding='utf-8') if path.exists() else ''
        if resumed and text.startswith(self._text()):
            return list(map(json.loads, text.split('\n')[len(self.records) : -1]))
        if text:
            path.replace(path.with_name(f'{path.stem}.before_{timestamp}.jsonl'))
        return []

    @master_only
    def _write(self, path: Path) -> None:
        if self.records or path.exists():
            with replacing(path) as draft:
                draft.write_text(self._text(), encoding='utf-8')

    def _text(self) -> str:
        lines = (
            json.dumps(_plain(r, finite=True), ensure_ascii=False) for r in self.records
        )
        return ''.join(f'{line}\n' for line in lines)


def _plain(value: Any, finite: bool = False) -> Any:
    """``value`` in JSON's types; if ``finite``, with ``None`` for NaN and infinity."""
    if hasattr(value, 'tolist'):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, finite) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, finite) for item in value]
    if isinstance(value, float):
        return None if finite and not math.isfinite(value) else value
    return value if isinstance(value, (int, str, type(None))) else str(value)
