"""``TasksHook``: the checks and the drawing that a run with an ``OmniModel`` needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from mmengine.runner import Runner

from ..compat.distributed import recomputing_in_one_graph
from ..compat.modules import unwrapped
from ..compat.runner import given_loop, is_training
from ..evaluation.eval_hook import OmniEvalHook
from ..extension import LoopExtension, OmniEvalLoop, RunnerHook
from ..labels.classes_hook import ClassesHook
from ..mixing.base import Mix
from ..sources.set_entries import STAGES, set_entries
from ..sources.train_spec import TrainSpec
from ..toolboxes.common.hooks import check_classes_only_of
from ..utils.errors import CheckpointError, quote_some
from ..utils.settings import type_name
from .visualizers import TaskVisualizers


class TasksHook(RunnerHook, LoopExtension):
    """Checks the routes and the loaded weights, and draws each task by its toolbox."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._model = unwrapped(runner.model)
        self._model.weights_at_start.adapt = self._fit_classes
        self._visualizers = TaskVisualizers(runner)
        self._limit_class_checks()

    def _fit_classes(self, task: str, checkpoint: dict[str, Any]) -> None:
        if classes := ClassesHook.find(self.runner):
            classes.fit_task_checkpoint(task, checkpoint)

    def _limit_class_checks(self) -> None:
        for hook in self.runner.hooks:
            check_classes_only_of(self._model.model_for(None), hook)

    def on_build(self, spec: TrainSpec, mix: Mix) -> None:
        self._model.take_sources(spec.source_names)

    def on_loaded(self, cleanup: ExitStack) -> None:
        self._limit_class_checks()  # of any hook that was registered since
        cleanup.enter_context(recomputing_in_one_graph(self.runner.model))

    def on_sets(self, names: Sequence[str]) -> None:
        self._visualizers.add(names)

    def evaluating(self, name: str | None) -> AbstractContextManager[None]:
        return self._visualizers.drawing(name)

    def after_val_iter(self, runner: Runner, **batch: Any) -> None:
        self._visualizers.hook.after_val_iter(runner, **batch)

    def after_test_iter(self, runner: Runner, **batch: Any) -> None:
        self._visualizers.hook.after_test_iter(runner, **batch)

    def before_train(self, runner: Runner) -> None:
        routes, sets = self._model.routes, _set_names(runner)
        routes.check_names({*routes.sources, *sets})
        self._model.weights_at_start.lacking.clear()  # training makes up for them
        for name, task in routes.tasks.items():
            kind = type_name(self._model.task_models[name])
            sources = [s for s in routes.sources if routes.task_of(s) == name]
            line = f'Task {name!r}: {kind} of {task.scope}, trained on '
            line += ', '.join(sources)
            scored = sorted(s for s in sets if routes.task_of(s) == name)
            if name == routes.main and given_loop(runner, 'val') is not None:
                scored.insert(0, 'val_dataloader')
            if scored:
                line += f'; scored on {", ".join(scored)}'
            runner.logger.info(line)

    def before_val(self, runner: Runner) -> None:
        self._check_loaded(runner.val_loop)

    def before_test(self, runner: Runner) -> None:
        self._check_loaded(runner.test_loop)

    def _check_loaded(self, loop: object) -> None:
        """Refuse to score a task whose weights the checkpoint did not have."""
        if is_training(self.runner):
            return
        routes = self._model.routes
        routes.check_names({*routes.sources, *_set_names(self.runner)})
        names: list[str | None] = [None]
        if isinstance(loop, OmniEvalLoop):
            names = [eval_set.name for eval_set in loop.sets]
        for task in map(routes.task_of, names):
            if keys := self._model.weights_at_start.unloaded_keys(task):
                raise CheckpointError(
                    f'the checkpoint lacks {quote_some(keys, 3)} of task {task!r}, '
                    'whose random weights would be scored. Name a checkpoint that has '
                    'the task, give the task a load_from, or set its sets to None.'
                )


def _set_names(runner: Runner) -> set[str]:
    names = {hook.name for hook in runner.hooks if isinstance(hook, OmniEvalHook)}
    for stage in STAGES:
        loop = given_loop(runner, stage)
        names.update(getattr(loop, 'entries', ()))
        for cfg in (loop, runner.cfg.get(f'{stage}_cfg')):
            if isinstance(cfg, Mapping):
                names.update(set_entries(cfg))
    return {name for name in names if name}
