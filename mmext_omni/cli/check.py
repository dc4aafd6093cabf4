"""Show what a run will train on or, with --iter, what one of its iterations did."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path

from mmengine.config import Config
from rich.console import Console
from rich.progress import Progress

from ..check.overlap import check_can_find_near_copies
from ..check.overview import Options, overview
from ..check.page import Page
from ..check.replay import replay
from ..sources.config_files import find_config
from ..utils.errors import ConfigError, check_count
from .common import add_config_flags, explain, short_errors
from .pictures import check_writable

EXIT_REFUSED = 1


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('config', help='the config file')
    add('--out', type=Path, metavar='FILE', help='the page; by default in this folder')
    add_config_flags(parser)
    add = parser.add_argument_group('before a run').add_argument
    add('--full', action='store_true', help='read every sample, and list the broken')
    add(
        '--near-copies',
        action='store_true',
        help="also find resized and recompressed copies of the sets' images",
    )
    add('--samples', type=int, metavar='N', help='pictures of each source and set')
    add('-n', '--ngpus', type=int, default=1, help='the world size to plan for')
    add = parser.add_argument_group('during or after a run').add_argument
    add(
        '--work-dir',
        type=Path,
        metavar='DIR',
        help="the run's, or one of its log folders",
    )
    add('--iter', type=int, metavar='N', help='counted from 1, as in the log')
    add('--rank', type=int, nargs='+', help='by default all')
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args = make_parser().parse_args(argv)
    console = Console(stderr=True)
    progress = Progress(
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    with short_errors(args.traceback), progress, warnings.catch_warnings():
        warnings.simplefilter('ignore')  # the toolboxes', of their own deprecations
        path = Path(find_config(args.config)).absolute()
        ending = 'check' if args.iter is None else f'iter_{args.iter}'
        out = (args.out or Path(f'{path.stem}_{ending}.html')).expanduser()
        _check_flags(args, out)
        page = _check(args, path, progress)
        page.write(out)
    print(page.summary(), f'Wrote {out.absolute()}', sep='\n')
    if page.problems:
        raise SystemExit(EXIT_REFUSED)


def _check_flags(args: argparse.Namespace, out: Path) -> None:
    check_writable('--out', out, ['.html'])
    for flag in ('samples', 'ngpus', 'iter'):
        if getattr(args, flag) is not None:
            check_count(f'--{flag}', getattr(args, flag))
    if args.iter is None and (args.work_dir or args.rank):
        raise ConfigError('--work-dir and --rank choose among batches. Add --iter N.')
    if args.iter and (args.full or args.near_copies or args.samples):
        raise ConfigError('--full, --near-copies and --samples do not go with --iter.')
    if args.near_copies:
        check_can_find_near_copies()


def _check(args: argparse.Namespace, path: Path, progress: Progress) -> Page:
    page = Page(
        path.name if args.iter is None else f'Iteration {args.iter} of {path.name}'
    )
    try:
        cfg = Config.fromfile(path)
        cfg.merge_from_dict(args.cfg_options or {})
    except Exception as error:
        if args.traceback or args.iter:
            raise
        page.problems.append(explain(error))
        return page
    if args.iter is None:
        options = Options(args.full, args.near_copies, args.samples, args.ngpus)
        overview(cfg, page, options, progress)
    else:
        folder = args.work_dir or cfg.get('work_dir') or Path('work_dirs', path.stem)
        folder = Path(folder).expanduser().absolute()
        replay(cfg, page, folder, args.iter, args.rank, progress)
    return page


if __name__ == '__main__':
    main()
