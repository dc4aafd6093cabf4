"""Shapes the lines that go to the vis backends, so that others' tools can read them.

mmdet's ``analyze_logs.py`` takes a key with a slash for the start of validation
results, and skips every plain key after it. Some trackers write a key as a path.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from mmengine.fileio import dump
from mmengine.runner import Runner
from mmengine.visualization import BaseVisBackend, LocalVisBackend, Visualizer

from ..compat.log_buffers import Gauge
from ..evaluation.reporter import HookResults
from ..extension import OmniEvalLoop
from ..utils.patching import overriding
from ..utils.settings import Settings


class LogLines:
    """Stands between the visualizer and its backends.

    Args:
        runner: The Runner.
        sources: The names of its sources.
        flat: Write a dot for each slash in the keys that this package adds.
    """

    def __init__(self, runner: Runner, sources: Collection[str], flat: bool) -> None:
        self._runner, self._flat = runner, flat
        self._endings = tuple(f'/{name}' for name in sources)

    @contextmanager
    def shaping(self) -> Iterator[None]:
        """Be in effect inside."""
        with ExitStack() as stack:
            is_needed = self._flat or len(self._endings) > 1
            for backend in backends_of(self._runner.visualizer) if is_needed else ():
                shaped = partial(self._add, backend, backend.add_scalars)
                stack.enter_context(overriding(backend, add_scalars=shaped))
            yield

    def _add(
        self,
        backend: BaseVisBackend,
        add_scalars: Callable[..., None],
        line: dict[str, Any],
        step: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        is_training, from_hook = 'iter' in line, isinstance(line, HookResults)
        if self._flat:
            line = self._flattened(line, is_training, from_hook)
        if isinstance(backend, LocalVisBackend):
            if from_hook and self._flat:
                # The script counts each `step` as training, and has no epoch 0.
                if step == 0:
                    line = {f'initial.{key}': value for key, value in line.items()}
                return write_line(backend, dict(line, eval_step=step))
            if is_training:
                plain = {key: value for key, value in line.items() if '/' not in key}
                line = {**plain, 'step': step, **line}
                if type(backend) is LocalVisBackend:
                    return write_line(backend, line, *args, **kwargs)
        return add_scalars(line, step, *args, **kwargs)

    def _flattened(
        self, line: dict[str, Any], is_training: bool, from_hook: bool
    ) -> dict[str, Any]:
        runner, stage = self._runner, 'train/' if is_training else 'val/'
        level = stage if runner.log_processor.log_with_hierarchy else ''
        sets = (
            runner.val_loop.sets[1:]
            if isinstance(runner.val_loop, OmniEvalLoop)
            else ()
        )
        starts = (*(one.prefix for one in sets), 'mean/') if sets else ()

        def is_ours(key: str) -> bool:
            if not is_training:
                return from_hook or key.startswith(starts)
            buffer = runner.message_hub.log_scalars.get(stage + key)
            return key.endswith(self._endings) or isinstance(buffer, Gauge)

        ours = {key: name for key in line if is_ours(name := key.removeprefix(level))}
        flat = {level + name.replace('/', '.'): line[key] for key, name in ours.items()}
        return {**flat, **{key: line[key] for key in line if key not in ours}}


def backends_of(visualizer: Visualizer) -> list[BaseVisBackend]:
    """Where it sends scalars and pictures."""
    return list(visualizer._vis_backends.values())


def write_line(
    backend: LocalVisBackend, line: Settings, file_path: str | None = None, **_: object
) -> None:
    """Add ``line``, as it is, to ``scalars.json`` and to the file beside it, if any.

    ``add_scalars`` would give it a ``step``, copy it, and encode it in Python for each
    file, which with many sources takes longer than the iterations between two lines.
    """
    text, ready = dump(line, file_format='json') + '\n', backend.experiment
    beside = [os.path.join(ready._save_dir, file_path)] if file_path else []
    for path in (*beside, ready._scalar_save_file):
        with open(path, 'a') as file:
            file.write(text)
