"""What the Runner knows, but does not offer in public."""

from __future__ import annotations

from typing import Any

from mmengine.runner import Runner


def seeds_differ_by_rank(runner: Runner) -> bool:
    """Whether the config sets ``diff_rank_seed``."""
    return runner._randomness_cfg.get('diff_rank_seed', False)


def shared_seed(runner: Runner) -> int:
    """The run's seed, without the rank that ``diff_rank_seed`` adds to it."""
    return int(runner.seed) - (runner.rank if seeds_differ_by_rank(runner) else 0)


def found_nothing_to_resume(runner: Runner) -> bool:
    """Whether a resume was asked for, and no checkpoint was loaded."""
    return runner._resume and not runner._has_loaded


def given_dataloader(runner: Runner, stage: str) -> Any:
    """The ``'train'``, ``'val'`` or ``'test'`` dataloader, as the user gave it."""
    return getattr(runner, f'_{stage}_dataloader')


def dataset_in_training(runner: Runner) -> object:
    """That of the train loop, if it is built. ``runner.train_loop`` would build it."""
    return getattr(getattr(runner._train_loop, 'dataloader', None), 'dataset', None)


def given_val_evaluator(runner: Runner) -> Any:
    """``val_evaluator``, as the user gave it."""
    return runner._val_evaluator


def pretend_world_size(runner: Runner, world_size: int) -> None:
    """Set the read-only ``runner.world_size``, which ``auto_scale_lr`` reads."""
    runner._world_size = world_size
