"""Every evaluation of a run, in memory, in its checkpoints and in a file."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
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
        self.records.append(dict(epoch=epoch, iter=iteration, metrics=_plain(metrics)))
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
        # Lines after the checkpoint belong to a future that is about to be redone.
        self._set_aside(path, runner.timestamp, resumed=state is not None)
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
    def _set_aside(self, path: Path, timestamp: str, resumed: bool) -> None:
        """Keep the file of an earlier run in the same folder, under another name."""
        text = path.read_text(encoding='utf-8') if path.exists() else ''
        if text and not (resumed and text.startswith(self._text())):
            path.replace(path.with_name(f'{path.stem}.before_{timestamp}.jsonl'))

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
