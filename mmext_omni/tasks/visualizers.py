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
        """Build what the sets of these names need."""
        runner, routes = self._runner, routes_of(self._runner.model)
        main_hook = next(filter(is_drawing, runner.hooks), None)
        for name in {routes.task_of(one) for one in names if routes.is_foreign(one)}:
            task = routes.tasks[name]
            cfg = task.file or drawing_config(task.scope)
            with error_context(f'the visualizer of task {name!r}'):
                visualizer = build_visualizer(cfg, task.scope, runner.visualizer)
                hook = build_drawing_hook(cfg, task.scope, visualizer, main_hook)
            self._by_task[name] = visualizer, hook

    @contextmanager
    def drawing(self, name: str | None) -> Iterator[None]:
        """Give the Runner the visualizer of a set's task inside, and mute its hooks."""
        runner = self._runner
        with ExitStack() as stack:
            if own := self._by_task.get(routes_of(runner.model).task_of(name)):
                stack.enter_context(overriding(runner, visualizer=own[0]))
                stack.enter_context(overriding(self, hook=own[1]))
                idle = {stage: getattr(Hook(), stage) for stage in _STAGES}
                for hook in filter(is_drawing, runner.hooks):
                    stack.enter_context(overriding(hook, **idle))
            yield
