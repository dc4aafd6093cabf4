"""Lets the sets of another toolbox's task be drawn by that toolbox."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from ..sources.routes import routes_of
from ..toolboxes.common.drawing import (
    build_drawing_hook,
    build_visualizer,
    drawing_config,
    is_drawing,
)
from ..utils.errors import error_context
from ..utils.patching import overriding

_STAGES = ('after_val_iter', 'after_test_iter')


class TaskVisualizers:
    """A visualizer and a visualization hook for each task of another toolbox.

    Attributes:
        hook: Draws the batches of the set that is being scored, if the Runner's own
            hooks cannot.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._by_task: dict[str, tuple[Visualizer, Hook]] = {}
        self.hook = Hook()

    def add(self, names: Iterable[str]) -> None:
        """Build a visualizer and a hook for these sets' tasks of other toolboxes."""
        runner, routes = self._runner, routes_of(self._runner.model)
        main_hook = next(filter(is_drawing, runner.hooks), None)
        for name in {routes.task_of(n) for n in names if routes.is_foreign(n)}:
            task = routes.tasks[name]
            cfg = task.file or drawing_config(task.scope)
            with error_context(f'the visualizer of task {name!r}'):
                visualizer = build_visualizer(cfg, task.scope, runner.visualizer)
                hook = build_drawing_hook(cfg, task.scope, visualizer, main_hook)
            self._by_task[name] = visualizer, hook

    @contextmanager
    def drawing(self, name: str | None) -> Iterator[None]:
        """Use the visualizer of a set's task, and mute the Runner's drawing hooks."""
        runner = self._runner
        with ExitStack() as stack:
            task = routes_of(runner.model).task_of(name)
            if task in self._by_task:
                visualizer, task_hook = self._by_task[task]
                stack.enter_context(overriding(runner, visualizer=visualizer))
                stack.enter_context(overriding(self, hook=task_hook))
                idle = {stage: getattr(Hook(), stage) for stage in _STAGES}
                for hook in filter(is_drawing, runner.hooks):
                    stack.enter_context(overriding(hook, **idle))
            yield
