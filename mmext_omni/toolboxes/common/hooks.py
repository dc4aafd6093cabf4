"""What the toolboxes' hooks do to a run."""

from __future__ import annotations

import copy
from typing import Any

from mmengine.hooks import EMAHook, ParamSchedulerHook
from mmengine.runner import Runner
from torch import nn

from ..registry import is_listed, row_for


def follows_training(hook: object) -> bool:
    """Return whether ``hook`` steps a scheduler, or updates averaged weights."""
    stock = isinstance(hook, (ParamSchedulerHook, EMAHook))
    return stock or is_listed('averaging_hooks', hook)


def check_classes_only_of(model: nn.Module, hook: Any) -> None:
    """Make ``hook``, if it checks the number of classes, see only ``model``.

    It would otherwise check the other tasks' heads too.
    """

    def check_head(runner: Runner, *args: object) -> None:
        runner_copy = copy.copy(runner)
        runner_copy.model = model
        type(hook)._check_head(hook, runner_copy, *args)

    if is_listed('class_check_hooks', hook):
        hook._check_head = check_head


def picture_folder(hook: object) -> str | None:
    """Name the attribute in which a hook has the folder of ``--show-dir``, if any."""
    return row_for('picture_folders', hook)


def bare_model_call(hook: object) -> str | None:
    """Name the method in which a hook runs the model without its wrapper, if any."""
    return row_for('bare_model_calls', hook)
