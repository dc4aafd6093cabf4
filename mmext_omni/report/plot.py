"""Draws the panels of one run or several."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from ..utils.plotting import as_text, canvas, downsample_minmax, set_integer_ticks
from .panels import Panel, arrange, unbroken_parts
from .run import Run

_PANEL_INCHES = 5.4, 3.0
_DASHES = ('-', '--', ':', '-.')
_LEGEND_ROWS = 10


def draw(
    runs: Sequence[Run],
    *,
    every_score: bool,
    title: str | None,
    size: tuple[float, float] | None,
    log_y: bool,
    **output: Any,
) -> int:
    """Draw ``runs`` over each other, and return how many scores were left out."""
    panels, left_out = arrange(runs, every_score)
    columns = min(math.ceil(math.sqrt(len(panels))), 4)
    rows = math.ceil(len(panels) / columns)
    size = size or (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows + 0.6)
    if title is None:
        title = runs[0].name if len(runs) == 1 else ''
    named = [panel for panel in panels if panel.kind != 'rate']
    sources = (name for run in runs for name in run.samples)
    names = dict.fromkeys([*sources, *(n for panel in named for n in panel.names)])
    texts = [*names, *(run.name for run in runs), *(panel.title for panel in panels)]
    with canvas(title, texts, size=size, **output) as figure:
        colours = dict(zip(names, _palette(len(names))))
        for number, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, number + 1)
            _draw_panel(axes, panel, colours, log_y)
            if panel.kind == 'loss':
                _mark_spikes(axes, panel, runs, colours)
            axes.set_xlim(0, max(1, *(run.iterations for run in runs)))
            set_integer_ticks(axes.xaxis, ticks=4)
            if number >= len(panels) - columns:
                axes.set_xlabel('iteration')
        if len(runs) > 1:
            _name_runs(figure, [run.name for run in runs], columns)
    return left_out


def _palette(count: int) -> list[Any]:
    pairs = sns.color_palette('tab20')
    dark_first = [*pairs[::2], *pairs[1::2]]
    return [*dark_first, *sns.color_palette('tab20b', max(count - 20, 0))][:count]


def _draw_panel(
    axes: Axes, panel: Panel, colours: Mapping[str, Any], log_y: bool
) -> None:
    axes.set_title(as_text(panel.title), loc='left')
    if panel.kind == 'stack':
        shown = _plot_stack(axes, panel, colours)
    else:
        shown = _plot_lines(axes, panel, colours)
    if panel.kind in ('stack', 'share'):
        axes.set_ylim(0, 1 if panel.kind == 'stack' else None)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif log_y and panel.kind != 'score':
        axes.set_yscale('log')
    if list(shown) not in (['lr'], [panel.title]):
        axes.legend(
            shown.values(),
            [as_text(name) for name in shown],
            loc='center left',
            bbox_to_anchor=(1, 0.5),
            ncols=math.ceil(len(shown) / _LEGEND_ROWS),
            fontsize='small' if len(shown) < _LEGEND_ROWS else 'x-small',
            frameon=False,
            handlelength=1.6,
            columnspacing=1,
        )


def _plot_lines(axes: Axes, panel: Panel, colours: Mapping[str, Any]) -> dict[str, Any]:
    """Plot a panel's curves, and return the legend's lines by name.

    Colour tells the runs apart or, if there is only one run, the names.
    """
    shown = {}
    run_colours = _palette(len(panel.curves))
    for number, name in enumerate(panel.names):
        style: dict[str, Any] = dict(lw=1.5, color='0.25', ls=_DASHES[number % 4])
        if len(run_colours) == 1 and panel.kind != 'rate':
            style.update(color=colours[name], ls='-')
        shown[name] = Line2D([], [], **style)
        for curves, colour in zip(panel.curves, run_colours):
            run_style = dict(style, color=colour) if len(run_colours) > 1 else style
            for marks, values in unbroken_parts(panel.kind, curves, name):
                kept = downsample_minmax(values)
                is_sparse_score = panel.kind == 'score' and len(marks) < 40
                has_dots = len(marks) == 1 or is_sparse_score
                axes.plot(
                    marks[kept],
                    values[kept],
                    marker='o' if has_dots else '',
                    ms=3.5,
                    drawstyle='steps-pre' if panel.kind == 'share' else 'default',
                    clip_on=not has_dots,
                    **run_style,
                )
    return shown


def _mark_spikes(
    axes: Axes, panel: Panel, runs: Sequence[Run], colours: Mapping[str, Any]
) -> None:
    """Mark each spike at the top edge, since its height would flatten the curves."""
    for run, colour in zip(runs, _palette(len(runs))):
        for spike in (spike for spike in run.spikes if spike.source in panel.names):
            colour = colour if len(runs) > 1 else colours[spike.source]
            axes.axvline(spike.iteration, color=colour, lw=0.8, ls=':')
            axes.plot(
                spike.iteration,
                1,
                marker='v' if math.isfinite(spike.loss) else 'X',
                color=colour,
                transform=axes.get_xaxis_transform(),
                clip_on=False,
            )


def _plot_stack(axes: Axes, panel: Panel, colours: Mapping[str, Any]) -> dict[str, Any]:
    (curves,) = panel.curves
    layers = np.nan_to_num([list(curve.values()) for curve in curves.values()])
    edges = list(curves[panel.names[0]])
    fills = [colours[name] for name in curves]
    areas = axes.stackplot(edges, layers, step='pre', colors=fills, lw=0)
    largest = np.sort(np.argsort(-layers.sum(axis=1))[: 2 * _LEGEND_ROWS])[::-1]
    return {panel.names[number]: areas[number] for number in largest}


def _name_runs(figure: Figure, names: Sequence[str], columns: int) -> None:
    lines = [Line2D([], [], color=colour, lw=3) for colour in _palette(len(names))]
    across = max(1, 45 * columns // (max(map(len, names)) + 8))
    labels = [as_text(name) for name in names]
    figure.legend(
        lines, labels, loc='outside lower center', ncols=across, frameon=False
    )
