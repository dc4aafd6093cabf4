"""The ways of the toolboxes' models, and of the hooks that look into them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ContextDecorator, contextmanager
from typing import Any

from mmengine.hooks import EMAHook, ParamSchedulerHook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from ...compat.ancestry import is_a

_RESIZERS = ('mmdet.BatchSyncRandomResize', 'mmpose.BatchSyncRandomResize')
_CLASS_CHECKS = ('mmdet.NumClassCheckHook', 'mmpretrain.ClassNumCheckHook')
#: Where the data preprocessors note that they reverse the order of the channels.
_REVERSALS = ('_channel_conversion', 'channel_conversion', 'to_rgb')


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


def rebuilds_train_loader(hook: object) -> bool:
    """Whether a hook makes a new loader from the config's ``train_dataloader``."""
    return is_a(hook, 'mmpose.YOLOXPoseModeSwitchHook', 'mmyolo.YOLOXModeSwitchHook')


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


def normalisation_of(preprocessor: nn.Module) -> dict[str, object]:
    """What a data preprocessor does to the values of an image."""
    facts: dict[str, object] = {}
    for key in ('mean', 'std'):
        values = dict(preprocessor.named_buffers()).get(key)
        numbers = () if values is None else values.flatten().tolist()
        facts[key] = [round(number, 3) for number in numbers] or None
    facts['bgr_to_rgb'] = any(getattr(preprocessor, key, False) for key in _REVERSALS)
    return facts


def check_classes_only_of(model: nn.Module, hook: Any) -> None:
    """Keep a class-number check, if ``hook`` is one, from the other tasks' heads."""

    def check_head(runner: Runner, *args: object) -> None:
        twin = copy.copy(runner)
        twin.model = model
        type(hook)._check_head(hook, twin, *args)

    if is_a(hook, *_CLASS_CHECKS):
        hook._check_head = check_head


def surround_bare_calls(hook: Any, context: Callable[[], ContextDecorator]) -> None:
    """If ``hook`` runs the model without its wrapper, let it do so in ``context``."""
    if is_a(hook, 'mmpretrain.PreciseBNHook'):
        hook._perform_precise_bn = context()(hook._perform_precise_bn)
