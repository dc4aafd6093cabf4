"""Styled figures that are saved or shown, with fonts for any name."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib import font_manager, rcParams
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from .files import replacing

_MOST_POINTS = 4000


def picture_suffixes() -> list[str]:
    """The file suffixes that ``canvas`` can save to."""
    return [f'.{suffix}' for suffix in FigureCanvasBase.get_supported_filetypes()]


def can_show() -> bool:
    """Whether a window can be opened."""
    has_display = os.environ.get('DISPLAY') or os.environ.get('WAYLAND_DISPLAY')
    if sys.platform == 'linux' and not has_display:
        return False
    from matplotlib import pyplot

    figure = pyplot.figure()
    pyplot.close(figure)
    return figure.canvas.required_interactive_framework is not None


@contextmanager
def canvas(
    title: str,
    names: Iterable[str],
    *,
    path: Path | None,
    show: bool,
    style: str,
    size: tuple[float, float],
) -> Iterator[Figure]:
    """A figure to fill, with fonts for ``names``. Afterwards it is saved or shown."""
    with sns.axes_style(style), sns.plotting_context('notebook'), mpl.rc_context():
        mpl.rcParams['font.family'] = families_for(''.join([title, *names]))
        if show:
            from matplotlib import pyplot
        figure = (pyplot.figure if show else Figure)(figsize=size, layout='constrained')
        yield figure
        figure.suptitle(as_text(title))
        if path is not None:
            with replacing(path) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)
        if show:
            pyplot.show()


def downsample_minmax(values: np.ndarray) -> np.ndarray:
    """Iterations enough to draw ``values``: every stretch keeps its extremes."""
    if len(values) <= _MOST_POINTS:
        return np.arange(len(values))
    width = 2 * len(values) // _MOST_POINTS
    stretches = values[: len(values) // width * width].reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    extremes = starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1)
    ends = starts + width - 1, np.arange(starts[-1] + width, len(values))
    return np.unique(np.concatenate([starts, *extremes, *ends]))


def set_integer_ticks(axis: Any, ticks: int = 8, whole: bool = True) -> None:
    """Give ``axis`` round ticks, with separators for thousands."""
    axis.set_major_locator(MaxNLocator(ticks, integer=whole, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(StrMethodFormatter('{x:,.10g}'))


def as_text(text: str) -> str:
    """matplotlib reads ``$...$`` as a formula, and hides a label like ``_name``."""
    return (' ' if text.startswith('_') else '') + text.replace('$', r'\$')


def families_for(text: str) -> list[str]:
    """The font families in effect, and after them any that ``text`` needs."""
    families = list(rcParams['font.family'])
    usual = font_manager.findfont(font_manager.FontProperties())
    lacking = _lacking(set(text) - set('\n\t'), usual)
    # Not from matplotlib's cache, which never learns of a font installed later.
    for path in sorted(font_manager.findSystemFonts()) if lacking else ():
        with suppress(OSError, RuntimeError):  # a kind of font that it cannot use
            if (left := _lacking(lacking, path)) != lacking:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                lacking = left
    return families


def _lacking(characters: set[str], path: str) -> set[str]:
    font = font_manager.get_font(path)
    return {one for one in characters if not font.get_char_index(ord(one))}
