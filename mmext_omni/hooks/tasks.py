"""What a run needs besides the model, if that has several tasks."""

from __future__ import annotations

from collections.abc import Mapping

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..compat.runner import given_loop, is_training
from ..errors import CheckpointError, listed
from ..evaluation.classes import STAGES
from ..evaluation.sets import SetsLoop
from ..settings import type_name
from ..sources.names import name_entries
from ..sources.routes import Routed, model_for, routes_of
from ..toolboxes.common.models import check_classes_only_of, unwrapped
from .evaluate import OmniEvalHook


class TasksHook(Hook):
    """Registered by the Omni loops, once for a Runner that has an ``OmniModel``."""

    priority = 'HIGHEST'

    @classmethod
    def join(cls, runner: Runner) -> None:
        """Register one, if ``runner`` needs it."""
        has_one = any(isinstance(hook, cls) for hook in runner.hooks)
        if isinstance(unwrapped(runner.model), Routed) and not has_one:
            for hook in runner.hooks:
                check_classes_only_of(model_for(runner.model, None), hook)
            runner.register_hook(cls())

    def before_train(self, runner: Runner) -> None:
        routes, sets = routes_of(runner.model), _set_names(runner)
        routes.check_names({*routes.sources, *sets})
        unwrapped(runner.model).note_training()
        for task, facts in routes.tasks.items():
            fed = [name for name in routes.sources if routes.task_of(name) == task]
            kind = type_name(model_for(runner.model, routes.lead(task, fed)))
            line = (
                f'Task {task!r}: {kind} of {facts.scope}, trained on {", ".join(fed)}'
            )
            scored = sorted(n for n in sets if routes.task_of(n) == task)
            runner.logger.info(line + f'; scored on {", ".join(scored)}' * bool(scored))

    def before_test(self, runner: Runner) -> None:
        self._check_loaded(runner, runner.test_loop)

    def before_val(self, runner: Runner) -> None:
        self._check_loaded(runner, runner.val_loop)

    def _check_loaded(self, runner: Runner, loop: object) -> None:
        if is_training(runner):  # which trains what was not loaded
            return
        model = unwrapped(runner.model)
        names = (
            [one.name for one in loop.sets] if isinstance(loop, SetsLoop) else [None]
        )
        model.routes.check_names({*model.routes.sources, *_set_names(runner)})
        for task in map(model.routes.task_of, names):
            if keys := model.lacking_weights(task):
                raise CheckpointError(
                    f'the checkpoint lacks {listed(keys, 3)} of task {task!r}, whose '
                    'random weights would be scored. Name a checkpoint that has the '
                    'task, give the task a load_from, or set its sets to None.'
                )


def _set_names(runner: Runner) -> set[str]:
    names = {hook.name for hook in runner.hooks if isinstance(hook, OmniEvalHook)}
    for stage in STAGES:
        loop = given_loop(runner, stage)
        names.update(getattr(loop, 'entries', ()))
        for cfg in (loop, runner.cfg.get(f'{stage}_cfg')):
            entries = cfg.get('sources') if isinstance(cfg, Mapping) else None
            names.update(name_entries(entries, {}))
    return {name for name in names if name}
