"""Puts an Omni loop in the place of a stock one that would score in the wrong classes.

A config may name only an Omni train loop. Its stock ``ValLoop`` and ``TestLoop`` stay,
as long as the main sets number their classes as the model does.
"""

from __future__ import annotations

from collections.abc import Mapping

from mmengine.runner import Runner, TestLoop, ValLoop

from ..compat.checkpoints import call_before_each_load
from ..compat.runner import (
    built_train_loop,
    given_dataloader,
    given_loop,
    replace_loop,
    runner_calling,
)
from ..extension import has_omni_training
from ..labels.classes_hook import ClassesHook
from ..labels.config import needs_omni_loop
from ..sources.config_files import dump_again
from ..sources.like_datasets import FILE_SPECIFIC_KEYS
from ..sources.set_entries import STAGES
from ..utils.errors import ConfigError, log
from ..utils.settings import type_name
from .evaluate import OmniTestLoop, OmniValLoop
from .hooks import add_model_hooks

_STOCK = dict(val=ValLoop, test=TestLoop)
_OMNI = dict(val=OmniValLoop, test=OmniTestLoop)


def map_stock_loops(runner: Runner, stage_to_run: str | None = None) -> None:
    """Replace those stock loops of ``runner`` whose set needs its labels mapped.

    Args:
        runner: A Runner whose config has an Omni train loop.
        stage_to_run: ``'val'`` or ``'test'``, if the Runner is about to build that
            loop.
    """
    classes = ClassesHook.of(runner).classes
    for stage in STAGES:
        if (loop := given_loop(runner, stage)) is None:
            continue
        omni_name = _OMNI[stage].__name__
        runs = stage == stage_to_run or not isinstance(loop, Mapping)
        if not needs_omni_loop(runner, stage, classes, runs):
            continue
        stock_names = 'None', _STOCK[stage].__name__
        if isinstance(loop, Mapping) and type_name(loop) in stock_names:
            replace_loop(runner, stage, {**loop, 'type': omni_name})
        elif type(loop) is _STOCK[stage]:
            # Its evaluator is kept, since a test script may have added to it.
            parts = given_dataloader(runner, stage), loop.evaluator, loop.fp16
            replace_loop(runner, stage, _OMNI[stage](runner, *parts))
        else:
            raise ConfigError(
                f"{stage}_dataloader's classes are not the model's, and "
                f'{type_name(loop)} cannot map them. Give {stage}_cfg '
                f'type={omni_name!r}.'
            )
        loader = given_dataloader(runner, stage)
        given = set(loader) if isinstance(loader, Mapping) else set()
        if keys := [key for key in FILE_SPECIFIC_KEYS if key in given]:
            log(
                f"A toolbox's test script fails on the {' and '.join(keys)} of "
                f'{stage}_dataloader, unless {stage}_cfg has type={omni_name!r}.'
            )
        if runner.cfg.get(f'{stage}_cfg') is not None:  # for the dump to work by itself
            runner.cfg[f'{stage}_cfg']['type'] = omni_name
            dump_again(runner)


def watch_for_stock_loops() -> None:
    """Call ``map_stock_loops`` when a Runner that does not train loads a checkpoint.

    With stock loops, a toolbox's test script runs nothing of ours but the loader.
    """
    call_before_each_load(_map_loops_of_loading_runner)


def _map_loops_of_loading_runner() -> None:
    runner = runner_calling(Runner.load_checkpoint)
    if runner is None or built_train_loop(runner) or not has_omni_training(runner):
        return
    classes_hook = ClassesHook.of(runner)
    if not classes_hook.has_checked_loops:
        classes_hook.has_checked_loops = (
            True  # first, since it may load a checkpoint too
        )
        add_model_hooks(runner)
        map_stock_loops(runner)
