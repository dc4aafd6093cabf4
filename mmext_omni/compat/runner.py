"""The private state of the Runner, of mmengine's global instances and of EMA hooks."""

from __future__ import annotations

import inspect
import os
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.hooks import EMAHook
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.runner import BaseLoop, Runner
from mmengine.runner import runner as runner_module
from mmengine.visualization import Visualizer

from ..utils.patching import overriding
from .ancestry import STOCK_PACKAGES


def seeds_differ_by_rank(runner: Runner) -> bool:
    """Return whether the config sets ``diff_rank_seed``."""
    return runner._randomness_cfg.get('diff_rank_seed', False)


def shared_seed(runner: Runner) -> int:
    """Return the run's seed, without the rank that ``diff_rank_seed`` adds to it."""
    return int(runner.seed) - (runner.rank if seeds_differ_by_rank(runner) else 0)


def awaits_resume(runner: Runner) -> bool:
    """Return whether a resume was asked for, and no checkpoint is fully loaded yet."""
    return runner._resume and not runner._has_loaded


def is_to_resume(runner: Runner) -> bool:
    """Return the Runner's ``resume`` argument."""
    return runner._resume


def resumes_from_latest(runner: Runner) -> bool:
    """Return whether the Runner is to resume from ``last_checkpoint``."""
    return runner._resume and runner._load_from is None


def will_resume(runner: Runner) -> bool:
    """Return whether the Runner is to resume, and has a checkpoint to resume from."""
    has_latest = os.path.exists(os.path.join(runner.work_dir, 'last_checkpoint'))
    return runner._resume and (runner._load_from is not None or has_latest)


def given_dataloader(runner: Runner, stage: str) -> Any:
    """Return the ``'train'``, ``'val'`` or ``'test'`` dataloader as it was given."""
    return getattr(runner, f'_{stage}_dataloader')


def built_train_loop(runner: Runner) -> Any:
    """Return the train loop if it is built, or else ``None``.

    ``runner.train_loop`` would build it.
    """
    return runner._train_loop if isinstance(runner._train_loop, BaseLoop) else None


def given_evaluator(runner: Runner, stage: str) -> Any:
    """Return the ``'val'`` or ``'test'`` evaluator as it was given."""
    return getattr(runner, f'_{stage}_evaluator')


def given_loop(runner: Runner, stage: str) -> Any:
    """Return a stage's loop if it is built, or else its config. This builds none."""
    return getattr(runner, f'_{stage}_loop')


def given_settings(runner: Runner) -> dict[str, Any]:
    """Return the Runner's training and validation arguments, by their config keys."""
    return dict(
        train_cfg=runner._train_loop,
        train_dataloader=runner._train_dataloader,
        val_cfg=runner._val_loop,
        val_dataloader=runner._val_dataloader,
        val_evaluator=runner._val_evaluator,
        optim_wrapper=runner.optim_wrapper,
        param_scheduler=runner.param_schedulers,
        auto_scale_lr=runner.auto_scale_lr,
    )


def pretend_world_size(runner: Runner, world_size: int) -> None:
    """Set the read-only ``runner.world_size``, which ``auto_scale_lr`` reads."""
    runner._world_size = world_size


def replace_loop(runner: Runner, stage: str, loop: object) -> None:
    """Give a stage another loop, or a loop's config."""
    setattr(runner, f'_{stage}_loop', loop)


def checkpoint_to_load(runner: Runner) -> str | None:
    """Return the Runner's ``load_from`` argument."""
    return runner._load_from


def runner_calling(method: Callable[..., object]) -> Runner | None:
    """Find the Runner that is now inside ``method``, on the call stack."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not method.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals['self']


def is_called_by_inferencer() -> bool:
    """Return whether an inferencer, or a toolbox's ``apis``, is on the call stack."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    modules = (str(frame.f_globals.get('__name__')).split('.') for frame in frames)
    return any(
        (package == 'mmengine' and inner[:1] == ['infer'])
        or (package in STOCK_PACKAGES and inner[:1] == ['apis'])
        for package, *inner in modules
    )


def is_training(runner: Runner) -> bool:
    """Return whether the Runner is training.

    A built train loop is no proof, since a test that reads ``max_iters`` builds it too.
    """
    if runner_calling(Runner.train) is runner:
        return True
    is_evaluating = runner in map(runner_calling, (Runner.val, Runner.test))
    return built_train_loop(runner) is not None and not is_evaluating


def checkpoint_of(runner: Runner, **options: object) -> dict[str, Any] | None:
    """Return what ``save_checkpoint`` would write, or ``None`` except on rank 0.

    The result shares the run's tensors.
    """
    captured: list[dict[str, Any]] = []

    def capture(checkpoint: dict[str, Any], *_: object, **__: object) -> None:
        captured.append(checkpoint)

    with overriding(runner_module, save_checkpoint=capture):
        runner.save_checkpoint(runner.work_dir, '.checkpoint.partial', **options)
    return captured[0] if captured else None


@contextmanager
def scratch_globals() -> Iterator[None]:
    """Log only errors in the context, then forget the global instances made in it."""
    managers = MMLogger, MessageHub, DefaultScope, Visualizer
    before = [set(manager._instance_dict) for manager in managers]
    name = f'scratch_{uuid.uuid4().hex}'
    MMLogger.get_instance(name, log_level='ERROR')
    DefaultScope.get_instance(name, scope_name='mmengine')
    try:
        yield
    finally:
        for manager, names in zip(managers, before):
            for new in set(manager._instance_dict) - names:
                instance = manager._instance_dict.pop(new)
                for handler in getattr(instance, 'handlers', ()):
                    handler.close()


def find_ema_hook(runner: Runner) -> EMAHook | None:
    """Return the ``EMAHook`` whose weights validation sees, if there is one.

    Of several, it is the last to swap its weights in.
    """
    return next(
        (hook for hook in reversed(runner.hooks) if isinstance(hook, EMAHook)), None
    )


@contextmanager
def ema_weights(hook: EMAHook | None) -> Iterator[None]:
    """Give the model the averaged weights of ``hook``, if any, for the context."""
    if hook is None:
        yield
        return
    hook._swap_ema_parameters()
    try:
        yield
    finally:
        hook._swap_ema_parameters()
