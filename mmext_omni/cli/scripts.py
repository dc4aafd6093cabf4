"""The commands that run the launch scripts, with this Python for the ranks."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from ..utils.errors import ConfigError
from .common import short_errors

_PACKAGE = Path(__file__).parents[1]


def dist_train() -> None:
    """Train with torchrun: ``omni-dist-train CONFIG PROCESSES [FLAGS]``."""
    _become('bash', _script('dist_train.sh'), *sys.argv[1:])


def slurm_train() -> None:
    """Train with srun: ``omni-slurm-train PARTITION JOB CONFIG WORK_DIR [FLAGS]``."""
    _become('bash', _script('slurm_train.sh'), *sys.argv[1:])


def sbatch() -> None:
    """Submit a job that requeues itself."""
    words = sys.argv[1:]
    with short_errors(False):
        split = words.index('--') if '--' in words else len(words)
        options, arguments = words[:split], words[split + 1 :]
        if len(arguments) < 2:
            raise ConfigError(
                'usage: omni-sbatch [OPTIONS OF sbatch] -- CONFIG WORK_DIR [FLAGS OF '
                'omni-train]'
            )
        if shutil.which('sbatch') is None:
            raise ConfigError('sbatch is not on PATH. Run this where Slurm is.')
    _become('sbatch', *options, _script('slurm_job.sh'), *arguments)


def _script(name: str) -> str:
    # Inside the package once it is installed, and beside it in a checkout.
    installed = _PACKAGE / 'tools' / name
    return str(installed if installed.exists() else _PACKAGE.parent / 'tools' / name)


def _become(*command: str) -> NoReturn:
    """Replace this process, so that signals and the exit status pass through."""
    os.execvpe(command[0], command, {'PYTHON': sys.executable, **os.environ})
