"""What the toolboxes' models remember, and how they predict and normalise."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmengine.runner import Runner
from torch import nn

from ...compat.modules import unwrapped
from ..registry import is_listed

#: Where the data preprocessors note that they reverse the order of the channels.
_REVERSALS = ('_channel_conversion', 'channel_conversion', 'to_rgb')


class InputSizes:
    """The size that each ``BatchSyncRandomResize`` drew last, and goes on using."""

    def __init__(self, runner: Runner) -> None:
        modules = unwrapped(runner.model).named_modules()
        self._resizers = {
            name: module
            for name, module in modules
            if is_listed('random_resizers', module)
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: resizer._input_size for name, resizer in self._resizers.items()}

    def load_state_dict(self, sizes: Mapping[str, Any]) -> None:
        for name in sizes.keys() & self._resizers.keys():
            self._resizers[name]._input_size = sizes[name]


def branches_of(model: nn.Module) -> tuple[str, ...]:
    """Return the branches that mmdet's ``TeacherStudentValLoop`` scores, or ``()``."""
    is_semi = is_listed('teacher_student_models', unwrapped(model))
    return ('teacher', 'student') if is_semi else ()


def default_branch(model: nn.Module) -> str:
    """Return the branch that a teacher-student model predicts with by default."""
    return unwrapped(model).semi_test_cfg.get('predict_on') or 'teacher'


@contextmanager
def predicting_on(model: nn.Module, branch: str) -> Iterator[None]:
    """Make a teacher-student model predict with ``branch``, within the context."""
    settings = unwrapped(model).semi_test_cfg
    former = default_branch(model)
    settings['predict_on'] = branch
    try:
        yield
    finally:
        settings['predict_on'] = former


def normalisation_of(preprocessor: nn.Module) -> dict[str, object]:
    """Return a data preprocessor's ``mean``, ``std`` and ``bgr_to_rgb``."""
    facts: dict[str, object] = {}
    for key in ('mean', 'std'):
        values = dict(preprocessor.named_buffers()).get(key)
        numbers = () if values is None else values.flatten().tolist()
        facts[key] = [round(number, 3) for number in numbers] or None
    facts['bgr_to_rgb'] = any(getattr(preprocessor, key, False) for key in _REVERSALS)
    return facts
