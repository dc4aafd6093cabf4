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

from ..compat.config import check_can_be_dumped
from ..compat.runner import scratch_globals
from ..labels.config import RunConfig
from ..utils.errors import (
    USE_OMNI_LOOP,
    ConfigError,
    check_choice,
    check_count,
    check_limit,
    error_context,
)
from ..utils.seeding import preserve_generators
from ..utils.settings import type_name, values_of
from .collect import collect_schedule
from .dry_config import (
    choose_hooks,
    dry_train_cfg,
    resolve_schedulers,
    run_config,
    scoped_loader,
    tells_groups_apart,
)
from .dry_loop import PARAMETERS
from .imports import ConfigImports, load_config
from .metrics_file import read_metrics
from .model_config import drop_inherited_model_keys
from .optimizer import build_optimizer
from .resumed import DryResume
from .schedule import Schedule

_MOST_GPUS = 100_000


class _NoModel(BaseModel):
    def __init__(self, run_config: RunConfig | None) -> None:
        super().__init__()
        self.run_config = run_config

    def forward(self, *args: object, **kwargs: object) -> None:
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
    resume: str | os.PathLike[str] | None = None,
) -> Schedule:
    """Return the schedule that training would follow, without data or a GPU.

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
        resume: A checkpoint, for the run so far and what a resume from it would do.
    """
    check_choice('parameter', parameter, PARAMETERS)
    check_limit('ngpus', ngpus, _MOST_GPUS)
    with (
        tempfile.TemporaryDirectory() as work_dir,
        scratch_globals(),
        preserve_generators(),
    ):
        cfg = load_config(config, cfg_options or {})
        drop_inherited_model_keys(cfg)
        dry_args: dict[str, Any] = dict(
            dataset_size=dataset_size, ngpus=ngpus, parameter=parameter
        )
        if progress is not None:  # behind a function, which the Runner never copies
            dry_args['progress'] = lambda *counts: progress(*counts)
        name = Path(cfg.filename or 'config').stem
        with error_context(name):
            return _record(name, cfg, work_dir, metrics, hooks, dry_args, resume)


def _record(
    name: str,
    cfg: Config,
    work_dir: str,
    metrics: object,
    wanted_hooks: Sequence[str],
    dry_args: dict[str, Any],
    checkpoint: str | os.PathLike[str] | None,
) -> Schedule:
    for key in ('train_cfg', 'train_dataloader', 'optim_wrapper'):
        if not cfg.get(key):
            raise ConfigError(f'it has no {key}, so it trains nothing.')
    check_can_be_dumped(cfg.to_dict())  # or the real run would not start
    notes: list[str] = []
    imports = ConfigImports(cfg, notes)
    parameter, ngpus = dry_args['parameter'], check_count('ngpus', dry_args['ngpus'])
    schedulers = resolve_schedulers(cfg.get('param_scheduler'), imports)
    hooks = choose_hooks(cfg, wanted_hooks, imports, notes)
    hook_names = [type_name(h) for h in hooks if type_name(h) != 'ParamSchedulerHook']
    if isinstance(metrics, (str, os.PathLike)):
        metrics = read_metrics(metrics, values_of('monitor', [schedulers, hooks]), cfg)
    every_group = tells_groups_apart(schedulers, hook_names)
    choice = cfg.train_cfg.get('resume_schedule')
    # A checkpoint's groups are named by their position among the config's groups.
    unmerged = every_group or (checkpoint is not None and choice != 'config')
    wrapper, names = build_optimizer(cfg, parameter, ngpus, unmerged, imports, notes)
    train_cfg = dict(dry_train_cfg(cfg, imports, notes), **dry_args)
    if checkpoint is not None and not train_cfg.get('omni'):
        raise ConfigError(
            f'only an Omni train loop resumes to a known schedule. {USE_OMNI_LOOP}.'
        )
    validates = cfg.get('val_cfg') is not None
    idle = ('timer', 'sampler_seed', 'logger', 'checkpoint', 'param_scheduler')
    start_method = multiprocessing.get_start_method(allow_none=True) or 'fork'
    # A real Runner with no model, and none of the hooks that log, time or save.
    runner = Runner(
        model=_NoModel(run_config(cfg, imports) if train_cfg.get('omni') else None),
        work_dir=work_dir,
        experiment_name=Path(work_dir).name,
        train_dataloader=scoped_loader(cfg.train_dataloader, imports),
        train_cfg=dict(
            train_cfg, metrics=metrics, validates=validates, hooks=hook_names
        ),
        optim_wrapper=wrapper,
        param_scheduler=schedulers,
        auto_scale_lr=cfg.get('auto_scale_lr'),
        randomness=dict(seed=(cfg.get('randomness') or {}).get('seed')),
        default_hooks=dict.fromkeys(idle),
        env_cfg=dict(mp_cfg=dict(mp_start_method=start_method)),
        log_level='ERROR',
    )
    runner.register_custom_hooks(hooks)
    resume = None
    if checkpoint is not None:
        merges_for = None if every_group else parameter
        resume = DryResume(runner, os.fspath(checkpoint), cfg, merges_for)
        runner.register_hook(resume)
    runner.train()
    schedule = collect_schedule(name, runner, parameter, names, notes)
    return schedule if resume is None else resume.with_logged_history(schedule, runner)
