"""The hooks that this package adds to a Runner by itself, in their order.

Each is a ``RunnerHook``, so adding one twice does nothing. A plugin's hook is added
when the plugin is asked for its ``LoopExtension``.
"""

from __future__ import annotations

from mmengine.runner import Runner

from ..checkpointing.config_hook import ConfigHook
from ..checkpointing.resume_hook import ResumeHook
from ..checkpointing.work_dir_hook import WorkDirHook
from ..compat.loops import loop_class
from ..compat.modules import unwrapped
from ..compat.runner import given_loop
from ..evaluation.history_hook import EvalHistoryHook
from ..extension import LOSS_ADAPTERS, LoopExtension, OmniEvalLoop, Plugin, RunnerHook
from ..labels.classes_hook import ClassesHook
from ..loading.waits import ValWaitHook
from ..mixing.base import Mix
from ..utils.settings import type_name
from .history_hook import TrainHistoryHook


def add_training_hooks(runner: Runner, mix: Mix) -> list[LoopExtension]:
    """Add what an Omni train loop needs, and return the plugins' extensions."""
    WorkDirHook.of(runner)
    ResumeHook.of(runner)
    TrainHistoryHook.of(runner)
    val_loop = given_loop(runner, 'val')
    if val_loop is not None and not issubclass(loop_class(val_loop), OmniEvalLoop):
        ValWaitHook.of(runner)
    return [*add_evaluation_hooks(runner), *_extensions(runner, mix, *LOSS_ADAPTERS)]


def add_evaluation_hooks(runner: Runner) -> list[LoopExtension]:
    """Add what any Omni loop needs, and return the model's extensions."""
    ClassesHook.of(runner)
    EvalHistoryHook.of(runner).checks_validation = True
    return add_model_hooks(runner)


def add_model_hooks(runner: Runner) -> list[LoopExtension]:
    """Add what checks a checkpoint against the model, under stock loops too."""
    ConfigHook.of(runner)
    wrapper, model = runner.model, unwrapped(runner.model)
    return _extensions(runner, *dict.fromkeys([wrapper, model]))


def log_added_hooks(runner: Runner) -> None:
    """Name the added hooks in the log. The Runner's own table came before them."""
    added = (hook for hook in runner.hooks if isinstance(hook, RunnerHook))
    names = ', '.join(f'{type_name(hook)} ({hook.priority})' for hook in added)
    runner.logger.info(f'Hooks added by mmext_omni: {names}')


def _extensions(runner: Runner, *owners: object) -> list[LoopExtension]:
    plugins = (owner for owner in owners if isinstance(owner, Plugin))
    extensions = (plugin.loop_extension(runner) for plugin in plugins)
    return [extension for extension in extensions if extension]
