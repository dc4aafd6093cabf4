"""What the commands share: their flags, their config, and how they fail."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mmengine.config import Config, DictAction

from ..sources.config_files import find_config
from ..utils.errors import CheckpointError, ConfigError, describe_error

EXIT_MISTAKE = 2
EXIT_INTERRUPTED = 130


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of every command that reads a config."""
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        help='override settings, as in key=value or key.nested="[a,b]"',
    )
    add_traceback_flag(parser)


def add_traceback_flag(parser: argparse.ArgumentParser) -> None:
    """Add ``--traceback``, the flag that ``short_errors`` obeys."""
    parser.add_argument(
        '--traceback',
        action='store_true',
        help='show the traceback of a config mistake',
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the config argument and the flags of the commands that run a model."""
    parser.add_argument('config', help='the config file')
    add_config_flags(parser)
    parser.add_argument('--work-dir', help='where logs and checkpoints go')
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        default='none',
        help='what started the processes of a distributed run',
    )
    parser.add_argument(
        '--local-rank', '--local_rank', type=int, default=0, help='set by the launcher'
    )


def load_run_config(args: argparse.Namespace) -> Config:
    """Load the config that ``args`` name, and apply their flags."""
    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    cfg = Config.fromfile(find_config(args.config))
    cfg.launcher = args.launcher
    cfg.merge_from_dict(args.cfg_options or {})
    default_dir = os.path.join('work_dirs', Path(cfg.filename).stem)
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or default_dir
    return cfg


@contextmanager
def short_errors(
    show_traceback: bool, still_setting_up: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Exit with a short message on a ``ConfigError``, or on any error during set-up.

    Other errors keep their traceback.
    """
    # As under `python -m`, so that custom_imports finds the user's own modules.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        yield
    except KeyboardInterrupt:
        print('interrupted', file=sys.stderr)
        raise SystemExit(EXIT_INTERRUPTED) from None
    except Exception as error:
        is_explained = isinstance(error, (ConfigError, CheckpointError))
        if show_traceback or not (isinstance(error, ConfigError) or still_setting_up()):
            raise
        print(f'error: {error if is_explained else explain(error)}', file=sys.stderr)
        raise SystemExit(EXIT_MISTAKE) from None


def explain(error: BaseException) -> str:
    """Describe an error of the set-up that is not one of ours."""
    if isinstance(error, ImportError):
        # mmengine answers a failed custom import with the whole of sys.path.
        while isinstance(error.__context__, ImportError):
            error = error.__context__
        return f'{describe_error(error)}. Install it, or add its folder to PYTHONPATH.'
    if isinstance(error, SyntaxError) and 'U+FEFF' in str(error):
        return (
            'a config begins with a byte order mark, which mmengine cannot read. Save '
            'it as plain UTF-8, without a BOM.'
        )
    where = traceback.extract_tb(error.__traceback__)[-1]
    place = f'{where.filename}:{where.lineno}'
    return f'{describe_error(error)}\n  at {place}; --traceback shows more'
