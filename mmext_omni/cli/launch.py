"""Builds the Runner for a command, on GPUs or on CPUs."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from ..checkpointing.signals import ExitAlone
from ..compat.config import check_can_be_dumped
from ..compat.distributed import is_data_parallel
from ..utils.errors import ConfigError
from .common import short_errors

# The variables in which each launcher gives the rank, world size and local rank.
_RANK_VARIABLES = dict(
    pytorch=('RANK', 'WORLD_SIZE', 'LOCAL_RANK'),
    slurm=('SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'),
    mpi=('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_RANK'),
)


class Launch(Hook):
    """Builds a command's Runner and, as its hook, notes when the set-up is over."""

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.setting_up = True

    def _before_iter(self, runner: Runner, *args: object, **kwargs: object) -> None:
        self.setting_up = False

    def build_runner(self, cfg: Config) -> Runner:
        """Check ``cfg``, set up its launcher, and build its Runner."""
        if 'model' not in cfg:
            raise ConfigError(f'{cfg.filename} has no model. Is it a complete config?')
        check_can_be_dumped(cfg.to_dict())
        if cfg.launcher != 'none':
            _check_launcher(cfg.launcher)
            if get_device() == 'cpu':
                _set_up_gloo(cfg)
        runner = RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)
        runner.register_hook(self)
        return runner


@contextmanager
def launch(show_traceback: bool) -> Iterator[Launch]:
    """Run a command, with short messages for mistakes and a tidy process group."""
    current = Launch()
    had_group = dist.is_initialized()
    with short_errors(show_traceback, lambda: current.setting_up):
        try:
            yield current
        except SystemExit as stop:
            if not isinstance(stop, ExitAlone):
                _leave_group(had_group)
            raise
        # Not after a fault, when the other ranks may never join in.
        _leave_group(had_group)


def _leave_group(had_group: bool) -> None:
    if dist.is_initialized() and not had_group:
        dist.destroy_process_group()


def _check_launcher(launcher: str) -> None:
    variable = _RANK_VARIABLES[launcher][0]
    if variable not in os.environ:
        raise ConfigError(
            f'--launcher {launcher} needs {variable} in the environment. Start the '
            'command through that launcher, or leave the flag out.'
        )


def _set_up_gloo(cfg: Config) -> None:
    """Set up a process group and a model wrapper for CPUs.

    mmengine's set-up, and its default model wrapper, assume CUDA.
    """
    dist_cfg = cfg.get('env_cfg', {}).get('dist_cfg', {})
    for variable, launcher_variable in zip(
        _RANK_VARIABLES['pytorch'], _RANK_VARIABLES[cfg.launcher]
    ):
        os.environ[variable] = os.environ.get(launcher_variable, '0')
    if cfg.launcher == 'slurm' and 'MASTER_ADDR' not in os.environ:
        command = ['scontrol', 'show', 'hostname', os.environ['SLURM_NODELIST']]
        hosts = subprocess.check_output(command, text=True).split()
        os.environ['MASTER_ADDR'] = hosts[0]
    os.environ.setdefault('MASTER_PORT', str(dist_cfg.get('port', 29500)))
    if not dist.is_initialized():
        dist.init_process_group(
            'gloo', timeout=timedelta(seconds=dist_cfg.get('timeout', 1800))
        )
    wrapper = cfg.get('model_wrapper_cfg') or dict(
        type='MMDistributedDataParallel',
        broadcast_buffers=False,
        find_unused_parameters=cfg.get('find_unused_parameters', False),
    )
    if is_data_parallel(wrapper):
        cfg.model_wrapper_cfg = {**wrapper, 'device_ids': None}
