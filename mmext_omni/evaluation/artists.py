"""Lets the sets of another toolbox's task be drawn by that toolbox."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..compat.patching import overriding
from ..errors import blame
from ..sources.routes import routes_of
from ..toolboxes.common.drawing import (
    build_drawing_hook,
    build_visualizer,
    drawing_config,
    is_drawing,
)

_STAGES = ('after_val_iter', 'after_test_iter')


class Artists:
    """A visualizer and a visualization hook for each task that the Runner's do not fit.

    Args:
        runner: The Runner.
        names: Those of the sets.
    """

    def __init__(self, runner: Runner, names: Iterable[str | None]) -> None:
        self._runner, self._routes = runner, routes_of(runner.model)
        self._mains_hooks = list(filter(is_drawing, runner.hooks))
        self._by_task = {}
        for task in set(
            map(self._routes.task_of, filter(self._routes.is_foreign, names))
        ):
            scope, file = self._routes.tasks[task].scope, self._routes.tasks[task].file
            cfg, main = (
                file or drawing_config(scope),
                next(iter(self._mains_hooks), None),
            )
            with blame(f'the visualizer of task {task!r}'):
                visualizer = build_visualizer(cfg, scope, runner.visualizer)
                hook = build_drawing_hook(cfg, scope, visualizer, main)
            self._by_task[task] = visualizer, hook

    @contextmanager
    def drawing(self, name: str | None) -> Iterator[Hook]:
        """Inside, the Runner's visualizer suits the set. Gives a hook to call."""
        if (task := self._routes.task_of(name)) not in self._by_task:
            yield Hook()
            return
        visualizer, hook = self._by_task[task]
        with ExitStack() as stack:
            stack.enter_context(overriding(self._runner, 'visualizer', visualizer))
            for unfit in self._mains_hooks:
                for stage in _STAGES:
                    stack.enter_context(
                        overriding(unfit, stage, getattr(Hook(), stage))
                    )
            yield hook
