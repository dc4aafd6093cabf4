"""Draw the learning rate that training will follow, without data and without a GPU."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpointing.lr_schedule import SCHEDULE_CHOICES
from ..preview import plot, preview_schedule
from ..preview.dry_loop import PARAMETERS
from ..preview.schedule import EXPORT_SUFFIXES
from ..sources.config_files import find_config
from ..utils.errors import ConfigError, check_count
from .common import add_config_flags, short_errors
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
    add('configs', nargs='+', metavar='config', help='several are drawn together')
    add(
        '-d',
        '--dataset-size',
        nargs='+',
        action='extend',
        metavar='[NAME=]ROWS',
        help="main's rows, or a source's, in place of building its dataset",
    )
    add('-n', '--ngpus', type=int, default=1, help='the world size to plan for')
    add('-p', '--parameter', choices=PARAMETERS, default='lr', help='what to draw')
    add(
        '--metrics',
        nargs='+',
        help='for plateau schedulers: a value a validation, a CSV, a history or a log',
    )
    add('--hooks', nargs='+', default=[], metavar='TYPE', help='hooks to run, by class')
    add('--resume', metavar='CHECKPOINT', help='draw the run so far, and what follows')
    add('--resume-schedule', choices=SCHEDULE_CHOICES, help='as for omni-train')
    add('--export', type=Path, metavar='FILE', help='write the values as .csv or .json')
    add_picture_flags(parser, size='9*5')
    add_config_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args = make_parser().parse_args(argv)
    with short_errors(args.traceback):
        configs = [Path(find_config(config)) for config in args.configs]
        options = dict(
            dataset_size=_read_sizes(args.dataset_size),
            ngpus=check_count('--ngpus', args.ngpus),
            parameter=args.parameter,
            metrics=_read_metrics(args.metrics),
            hooks=args.hooks,
            cfg_options=_read_options(args),
            resume=args.resume,
        )
        picture = read_picture_flags(args, f'{configs[0].stem}_{args.parameter}.png')
        check_writable('--export', args.export, EXPORT_SUFFIXES)

        schedules = []
        for number, config in enumerate(configs, 1):
            with _Progress() as progress:
                schedules.append(preview_schedule(config, progress=progress, **options))
            print(schedules[-1].summary(), end='\n\n')
            if args.export is not None:
                table = numbered(args.export, number, len(configs), config.stem)
                schedules[-1].export(table)
                print(f'Exported to {table.absolute()}')
        plot.draw(schedules, **picture)
        if picture['path'] is not None:
            print(f'Saved the picture to {picture["path"].absolute()}')


def _read_options(args: argparse.Namespace) -> dict[str, Any]:
    options = dict(args.cfg_options or {})
    if args.resume_schedule is not None:
        if args.resume is None:
            raise ConfigError('--resume-schedule needs --resume CHECKPOINT.')
        options['train_cfg.resume_schedule'] = args.resume_schedule
    return options


def _read_sizes(items: Sequence[str] | None) -> dict[Any, int]:
    sizes: dict[Any, int] = {}
    for item in items or ():
        name, _, rows = item.rpartition('=')
        if not re.fullmatch(r'\d+|\d{1,3}([,_]\d{3})+', rows) or not rows.strip('0,_'):
            raise ConfigError(
                f'--dataset-size got {item!r}. Give a number above 0, or NAME=ROWS.'
            )
        if (name or None) in sizes:
            raise ConfigError(
                f'--dataset-size got a second size, {item!r}, for one source.'
            )
        sizes[name or None] = int(re.sub('[,_]', '', rows))
    return sizes


def _read_metrics(items: Sequence[str] | None) -> Any:
    if items is None:
        return None
    try:
        return [float(text) for text in re.findall(r'[^\s,\[\]]+', ' '.join(items))]
    except ValueError:
        if len(items) == 1 and Path(items[0]).is_file():
            return items[0]
        raise ConfigError(
            f'--metrics got {" ".join(items)!r}, which is neither numbers nor a file.'
        ) from None


class _Progress:
    """Shows the progress on stderr, for runs that take more than a second."""

    def __init__(self) -> None:
        self._next: float | None = None
        self._shown = False

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        self._next = self._next or now + 1
        if now >= self._next:
            self._next = now + 0.5
            self._shown = True
            line = f'\r{done:,} of {total:,} iterations'
            print(line, end='', file=sys.stderr, flush=True)

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            print(file=sys.stderr)


if __name__ == '__main__':
    main()
