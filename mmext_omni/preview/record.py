"""Runs a config dry, on a real Runner, and collects its schedule."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.runner import Runner

from ..compat.scratch import scratch_globals, without_optional_imports
from ..errors import ConfigError, blame, check_choice
from ..loading.seeding import preserve_generators
from ..loops.dry import PARAMETERS
from .collect import collect_schedule
from .metrics import read_metrics
from .optimizer import build_optimizer, merge_equal_groups
from .schedule import Schedule
from .settings import (
    choose_hooks,
    dry_train_cfg,
    lists_per_group,
    resolve_schedulers,
    scoped_loader,
    values_of,
)
from .toolbox import Toolbox, load_config


class _NoModel(BaseModel):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError('a dry run has no model to call')


def preview_schedule(
    config: str | os.PathLike[str] | Config,
    *,
    dataset_size: int | Mapping[str, int] | None = None,
    ngpus: int = 1,
    parameter: str = 'lr',
    metrics: str | os.PathLike[str] | Sequence[Any] | None = None,
    hooks: Sequence[str] = (),
    cfg_options: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Schedule:
    """The schedule that training would follow, without data and without a GPU.

    Args:
        config: A config, or its path.
        dataset_size: Main's rows, or rows by source. Without it a dataset is built,
            but only if the schedule depends on its length.
        ngpus: The world size to plan for.
        parameter: ``'lr'``, ``'momentum'`` or ``'wd'``.
        metrics: For plateau schedulers: a value for each validation, or the path of
            a CSV or evaluation history file.
        hooks: Class names of the config's hooks that should run.
        cfg_options: Settings to override, by dotted key.
        progress: Is called now and then with the iterations done, and their total.
    """
    check_choice('parameter', parameter, PARAMETERS)
    notes: list[str] = []
    with (
        tempfile.TemporaryDirectory() as work_dir,
        scratch_globals(),
        preserve_generators(),
    ):
        cfg = load_config(config, cfg_options or {})
        name = Path(cfg.filename or 'config').stem
        with blame(name):
            for key in ('train_cfg', 'train_dataloader', 'optim_wrapper'):
                if not cfg.get(key):
                    raise ConfigError(f'it has no {key}, so it trains nothing.')
            toolbox = Toolbox(cfg, notes)
            schedulers = resolve_schedulers(cfg.get('param_scheduler'), toolbox)
            chosen_hooks = choose_hooks(cfg, hooks, toolbox, notes)
            if isinstance(metrics, (str, os.PathLike)):
                metrics = read_metrics(
                    metrics, values_of('monitor', [schedulers, chosen_hooks])
                )
            wrapper, names = build_optimizer(cfg, parameter, toolbox, notes)
            if not hooks and not lists_per_group(schedulers):
                merge_equal_groups(wrapper, parameter)
            dry_args = dict(
                dataset_size=dataset_size,
                ngpus=ngpus,
                parameter=parameter,
                metrics=metrics,
                validates=cfg.get('val_cfg') is not None,
                hooks=hooks,
                progress=progress
                and (lambda *counts: progress(*counts)),  # never copied
            )
            runner = _quiet_runner(
                work_dir,
                train_dataloader=scoped_loader(cfg.train_dataloader, toolbox),
                train_cfg={**dry_train_cfg(cfg.train_cfg, toolbox, notes), **dry_args},
                optim_wrapper=wrapper,
                param_scheduler=schedulers,
                auto_scale_lr=cfg.get('auto_scale_lr'),
                randomness=dict(seed=(cfg.get('randomness') or {}).get('seed')),
            )
            runner.register_custom_hooks(chosen_hooks)
            runner.train()
            return collect_schedule(name, runner, parameter, names, notes)


def _quiet_runner(work_dir: str, **settings: Any) -> Runner:
    """A real Runner with no model, and none of the hooks that log, time or save."""
    idle = ('timer', 'sampler_seed', 'logger', 'checkpoint', 'param_scheduler')
    start_method = multiprocessing.get_start_method(allow_none=True) or 'fork'
    with without_optional_imports():
        return Runner(
            model=_NoModel(),
            work_dir=work_dir,
            experiment_name=Path(work_dir).name,
            default_hooks=dict.fromkeys(idle),
            env_cfg=dict(mp_cfg=dict(mp_start_method=start_method)),
            log_level='ERROR',
            **settings,
        )
