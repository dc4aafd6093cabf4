"""What the toolboxes' models keep outside their ``state_dict``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmengine.hooks import EMAHook, ParamSchedulerHook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from . import is_a

_RESIZERS = ('mmdet.BatchSyncRandomResize', 'mmpose.BatchSyncRandomResize')


def unwrapped(model: nn.Module) -> Any:
    """The model under DDP, or under another of mmengine's wrappers."""
    return model.module if is_model_wrapper(model) else model


class InputSizes:
    """The size that each ``BatchSyncRandomResize`` drew last, and goes on using."""

    def __init__(self, runner: Runner) -> None:
        modules = unwrapped(runner.model).named_modules()
        self._resizers = {name: one for name, one in modules if is_a(one, *_RESIZERS)}

    def state_dict(self) -> dict[str, Any]:
        return {name: resizer._input_size for name, resizer in self._resizers.items()}

    def load_state_dict(self, sizes: Mapping[str, Any]) -> None:
        for name in sizes.keys() & self._resizers.keys():
            self._resizers[name]._input_size = sizes[name]


def follows_training(hook: object) -> bool:
    """Whether a hook moves the optimizer or averaged weights on, as training does."""
    stock = isinstance(hook, (ParamSchedulerHook, EMAHook))
    return stock or is_a(hook, 'mmdet.MeanTeacherHook')


def branches_of(model: nn.Module) -> tuple[str, ...]:
    """Those that mmdet's ``TeacherStudentValLoop`` scores; none for most models."""
    is_semi = is_a(unwrapped(model), 'mmdet.SemiBaseDetector')
    return ('teacher', 'student') if is_semi else ()


def default_branch(model: nn.Module) -> str:
    """The branch that predicts when nobody chooses."""
    return unwrapped(model).semi_test_cfg.get('predict_on') or 'teacher'


@contextmanager
def predicting_on(model: nn.Module, branch: str) -> Iterator[None]:
    """Let one of the model's ``branches_of`` predict, inside."""
    settings, former = unwrapped(model).semi_test_cfg, default_branch(model)
    settings['predict_on'] = branch
    try:
        yield
    finally:
        settings['predict_on'] = former
