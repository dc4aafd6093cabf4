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
    """Reshapes each line of scalars between the visualizer and its backends.

    Args:
        runner: The Runner.
        sources: The names of the run's sources.
        flat: Write a dot for each slash in the keys that this package adds.
    """

    def __init__(self, runner: Runner, sources: Collection[str], flat: bool) -> None:
        self._runner, self._flat = runner, flat
        self._endings = tuple(f'/{name}' for name in sources)

    @contextmanager
    def shaping(self) -> Iterator[None]:
        """Reshape the backends' lines in a ``with`` block."""
        with ExitStack() as stack:
            if self._flat or len(self._endings) > 1:
                for backend in backends_of(self._runner.visualizer):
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
        is_training = 'iter' in line
        from_hook = isinstance(line, HookResults)
        if self._flat:
            line = self._flattened(line, is_training, from_hook)
        if isinstance(backend, LocalVisBackend):
            if from_hook and self._flat:
                # `analyze_logs.py` counts each `step` as training, and has no epoch 0.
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
        """Return ``line`` with a dot for each slash in this package's keys."""
        runner = self._runner
        stage = 'train/' if is_training else 'val/'
        level = stage if runner.log_processor.log_with_hierarchy else ''
        prefixes: tuple[str, ...] = ()
        if isinstance(runner.val_loop, OmniEvalLoop):
            other_sets = runner.val_loop.sets[1:]
            if other_sets:
                prefixes = (*(eval_set.prefix for eval_set in other_sets), 'mean/')

        def is_ours(key: str) -> bool:
            if not is_training:
                return from_hook or key.startswith(prefixes)
            buffer = runner.message_hub.log_scalars.get(stage + key)
            return key.endswith(self._endings) or isinstance(buffer, Gauge)

        names = {key: key.removeprefix(level) for key in line}
        ours = {key: name for key, name in names.items() if is_ours(name)}
        flat = {level + name.replace('/', '.'): line[key] for key, name in ours.items()}
        return {**flat, **{key: line[key] for key in line if key not in ours}}


def backends_of(visualizer: Visualizer) -> list[BaseVisBackend]:
    """Return the backends to which ``visualizer`` sends scalars and pictures."""
    return list(visualizer._vis_backends.values())


def write_line(
    backend: LocalVisBackend, line: Settings, file_path: str | None = None, **_: object
) -> None:
    """Add ``line``, as it is, to ``scalars.json`` and to the file beside it, if any.

    ``add_scalars`` would give it a ``step``, copy it, and encode it in Python for each
    file, which with many sources takes longer than the iterations between two lines.
    """
    text = dump(line, file_format='json') + '\n'
    ready = backend.experiment  # which makes the backend set up its files
    beside = [os.path.join(ready._save_dir, file_path)] if file_path else []
    for path in (*beside, ready._scalar_save_file):
        with open(path, 'a') as file:
            file.write(text)
