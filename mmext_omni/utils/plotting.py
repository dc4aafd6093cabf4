"""Draws styled figures to save or show: fonts for any name, ticks and downsampling."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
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
    """List the file suffixes that ``canvas`` can save to."""
    return [f'.{suffix}' for suffix in FigureCanvasBase.get_supported_filetypes()]


def can_show() -> bool:
    """Return whether a window can be opened."""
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
    """Yield a figure with fonts for ``names``, and then save or show it."""
    with sns.axes_style(style), sns.plotting_context('notebook'), mpl.rc_context():
        mpl.rcParams['font.family'] = families_for(''.join([title, *names]))
        if show:
            from matplotlib import pyplot

            figure = pyplot.figure(figsize=size, layout='constrained')
        else:
            figure = Figure(figsize=size, layout='constrained')
        yield figure
        figure.suptitle(as_text(title))
        if path is not None:
            with replacing(path) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)
        if show:
            pyplot.show()


def downsample_minmax(values: np.ndarray) -> np.ndarray:
    """Return the indices of enough ``values`` to draw their curve.

    Each stretch of the curve keeps its minimum and its maximum.
    """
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
    """Escape ``text``, so that matplotlib shows it as it is.

    matplotlib reads ``$...$`` as a formula, and hides a label like ``_name``.
    """
    escaped = text.replace('$', r'\$')
    return f' {escaped}' if text.startswith('_') else escaped


def without_formulas() -> AbstractContextManager[None]:
    """Return a context in which another project's figure shows ``$`` as it is."""
    return mpl.rc_context({'text.parse_math': False})


def families_for(text: str) -> list[str]:
    """Return the current font families, followed by any more that ``text`` needs."""
    families = list(rcParams['font.family'])
    default_font = font_manager.findfont(font_manager.FontProperties())
    missing = _missing_from_font(set(text) - set('\n\t'), default_font)
    if not missing:
        return families
    # Not from matplotlib's cache, which never learns of a font installed later.
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # a kind of font that it cannot use
            still_missing = _missing_from_font(missing, path)
            if still_missing != missing:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                missing = still_missing
    return families


def _missing_from_font(characters: set[str], path: str) -> set[str]:
    font = font_manager.get_font(path)
    return {
        character for character in characters if not font.get_char_index(ord(character))
    }
