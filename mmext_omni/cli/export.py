"""Write one task of a run as a config and a checkpoint that need only its toolbox."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from mmengine.config import Config

from ..compat.runner import scratch_globals
from ..export.exporter import export
from ..export.trained_run import config_in
from ..sources.config_files import find_config
from .common import add_config_flags, short_errors


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'config',
        nargs='?',
        help="the run's config file; by default the checkpoint's own",
    )
    parser.add_argument('checkpoint', help='a path or a URL')
    parser.add_argument(
        '--out',
        required=True,
        type=Path,
        metavar='DIR',
        help='the folder for config.py and model.pth',
    )
    parser.add_argument('--task', help='by default that of --source, or the main task')
    parser.add_argument(
        '--source', help='the source whose BatchNorm statistics and test set to take'
    )
    add_config_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args = make_parser().parse_intermixed_args(argv)
    with (
        short_errors(args.traceback),
        scratch_globals(),
        TemporaryDirectory() as folder,
    ):
        if args.config is None:
            cfg = config_in(args.checkpoint, Path(folder))
        else:
            cfg = Config.fromfile(find_config(args.config))
        options = args.cfg_options or {}
        cfg.merge_from_dict(options)
        out = args.out.expanduser()
        notes = export(cfg, args.checkpoint, out, args.task, args.source, options)
        print(*notes, sep='\n')


if __name__ == '__main__':
    main()
