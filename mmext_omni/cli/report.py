"""Draw what a run did: each source's loss and share, each set's scores, and the LR."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from ..report import plot
from ..report.run import read_run
from ..report.scores import format_scores, keep_matching
from ..utils.files import safe_name
from .common import add_traceback_flag, short_errors
from .pictures import (
    BriefParser,
    add_picture_flags,
    check_writable,
    numbered,
    read_picture_flags,
)


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    parser = BriefParser(description=__doc__)
    add = parser.add_argument
    add('work_dirs', nargs='+', metavar='work_dir', help='several are drawn together')
    add('--metrics', nargs='+', metavar='PATTERN', help="scores to keep, as '*/mIoU'")
    add('--export', type=Path, metavar='FILE', help='write the values as .csv')
    add_picture_flags(parser, size=None)
    add_traceback_flag(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args = make_parser().parse_args(argv)
    with short_errors(args.traceback):
        folders = [Path(os.path.abspath(folder)) for folder in args.work_dirs]
        picture = read_picture_flags(args, f'{safe_name(folders[0].name)}_report.png')
        check_writable('--export', args.export, ['.csv'])
        runs = list(map(read_run, folders, _names_of(folders)))
        if args.metrics:
            runs = keep_matching(runs, args.metrics)
        for number, run in enumerate(runs, 1):
            print(format_scores(run), end='\n\n')
            if args.export is not None:
                table = numbered(args.export, number, len(runs), safe_name(run.name))
                run.export(table)
                print(f'Exported to {table.absolute()}')
        left_out = plot.draw(runs, every_score=bool(args.metrics), **picture)
        if left_out:
            print(f'{left_out} more scores are not drawn. Choose with --metrics.')
        if picture['path'] is not None:
            print(f'Saved the picture to {picture["path"].absolute()}')


def _names_of(folders: Sequence[Path]) -> list[str]:
    """Name each folder by the shortest end of its path that tells them all apart."""
    for length in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = [str(Path(*folder.parts[-length:])) for folder in folders]
        if len(set(names)) == len(set(folders)):
            break
    return names


if __name__ == '__main__':
    main()
