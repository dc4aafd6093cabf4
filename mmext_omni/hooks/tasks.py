"""What a run needs besides the model, if that has several tasks."""

from __future__ import annotations

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..errors import log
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
        for task, facts in routes.tasks.items():
            fed = [name for name in routes.sources if routes.task_of(name) == task]
            kind = type_name(model_for(runner.model, routes.lead(task, fed)))
            line = (
                f'Task {task!r}: {kind} of {facts.scope}, trained on {", ".join(fed)}'
            )
            scored = sorted(n for n in sets if n and routes.task_of(n) == task)
            runner.logger.info(line + f'; scored on {", ".join(scored)}' * bool(scored))
        known = {*routes.sources, *sets}
        if unknown := [name for name in routes.given if name not in known]:
            log(f'routes names {unknown}, but this run has no such source or set.')


def _set_names(runner: Runner) -> set[str | None]:
    hooks = {hook.name for hook in runner.hooks if isinstance(hook, OmniEvalHook)}
    tested = name_entries((runner.cfg.get('test_cfg') or {}).get('sources'), {})
    return {*hooks, *tested, *getattr(runner.val_loop, 'entries', ())}
