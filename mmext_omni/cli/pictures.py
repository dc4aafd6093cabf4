"""What the commands that draw share: their flags for saving and style."""

from __future__ import annotations

import argparse
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from ..utils.errors import ConfigError, check_choice
from ..utils.plotting import can_show, picture_suffixes
from .common import EXIT_MISTAKE

_STYLES = ('whitegrid', 'darkgrid', 'white', 'dark', 'ticks')


class BriefParser(argparse.ArgumentParser):
    """A parser that reports a wrong flag in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_MISTAKE, f'error: {message}\n')


def add_picture_flags(parser: argparse.ArgumentParser, size: str | None) -> None:
    """Add the flags for saving and style. ``size`` is the default ``--window-size``."""
    add = parser.add_argument
    add('-s', '--save-path', type=Path, help='save the picture, as .png, .pdf or .svg')
    add('--not-show', action='store_true', help='open no window')
    add('--title', help='defaults to the name of what is drawn')
    add('--style', choices=_STYLES, default=_STYLES[0], help="one of seaborn's styles")
    add('--window-size', default=size, metavar='W*H', help='the size, in inches')
    add('--log-y', action='store_true', help='use a logarithmic axis')


def read_picture_flags(args: argparse.Namespace, fallback: str) -> dict[str, Any]:
    """Return the arguments for ``draw`` that the picture flags give.

    A picture that is not shown, and has no ``--save-path``, is saved to ``fallback``.
    """
    size = None if args.window_size is None else _read_window_size(args.window_size)
    show = not args.not_show and can_show()
    path = args.save_path
    if path is None and not show:
        path = Path(fallback)
    check_writable('--save-path', path, picture_suffixes())
    style = dict(title=args.title, style=args.style, size=size, log_y=args.log_y)
    return dict(style, path=path, show=show)


def numbered(path: Path, number: int, total: int, name: str) -> Path:
    """Return the export's path for one of ``total`` runs that are drawn together."""
    return path if total == 1 else path.with_stem(f'{path.stem}_{number}_{name}')


def check_writable(flag: str, path: Path | None, suffixes: Collection[str]) -> None:
    """Refuse at the start a file that could not be written at the end."""
    if path is None:
        return
    if path.is_dir():
        raise ConfigError(f'{flag} {str(path)!r} is a folder. Give a file name.')
    check_choice(f'the suffix of {flag}', path.suffix.lower(), suffixes)
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ConfigError(
            f'{flag} cannot write to {str(path)!r}: {error.strerror}.'
        ) from None


def _read_window_size(text: str) -> tuple[float, float]:
    match = re.fullmatch(r'\s*(\d+(?:\.\d+)?)\s*[*xX]\s*(\d+(?:\.\d+)?)\s*', text)
    if match is None or not all(2 <= float(side) <= 100 for side in match.groups()):
        raise ConfigError(
            f"--window-size is {text!r}. Give inches from 2 to 100, as in '9*5'."
        )
    return float(match[1]), float(match[2])
