"""Draws schedules: their curves, a short warm-up and the sources' shares."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..utils.plotting import as_text, canvas, downsample_minmax, set_integer_ticks
from .schedule import Schedule

_AXIS_NAMES = dict(lr='learning rate', momentum='momentum', wd='weight decay')
_MOST_IN_LEGEND = 8
# A warm-up shorter than this part of the run gets a panel of its own.
_SHORT_WARM_UP = 0.03


def draw(
    schedules: Sequence[Schedule],
    *,
    path: Path | None = None,
    show: bool = False,
    title: str | None = None,
    style: str = 'whitegrid',
    size: tuple[float, float] = (9, 5),
    log_y: bool = False,
) -> Figure:
    """Draw ``schedules`` over each other, and save or show the picture."""
    if title is None:
        title = schedules[0].name if len(schedules) == 1 else ''
    names = (
        name
        for s in schedules
        for name in (s.name, *s.curves, *(source.name for source in s.sources))
    )
    with canvas(title, names, path=path, show=show, style=style, size=size) as figure:
        _draw_panels(figure, schedules, log_y)
    return figure


def _draw_panels(figure: Figure, schedules: Sequence[Schedule], log_y: bool) -> None:
    mixed = [schedule for schedule in schedules if schedule.shares is not None]
    warm_up = _short_warm_up(schedules)
    grid = figure.add_gridspec(
        1 + len(mixed),
        2 if warm_up else 1,
        height_ratios=[3] + [1] * len(mixed),
        width_ratios=[1, 4] if warm_up else None,
    )
    axes = figure.add_subplot(grid[0, -1])
    axes.set_yscale('log' if log_y else 'linear')
    # Iterations in a unit of the lower axis, for each schedule.
    in_epochs = all(schedule.epoch_length for schedule in schedules)
    units = {s: (s.epoch_length or 1) if in_epochs else 1 for s in schedules}

    lines = _plot_curves(axes, schedules, units)
    for moment in {s.resumed_at / units[s] for s in schedules if s.resumed_at}:
        axes.axvline(moment, color='gray', ls=':', lw=1)
    axes.set_xlim(0, max(len(s) / units[s] for s in schedules))
    if not log_y and schedules[0].parameter != 'momentum':
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
    left = axes
    if warm_up:
        left = figure.add_subplot(grid[0, 0], sharey=axes)
        shown = int(1.6 * warm_up) + 1
        _plot_curves(left, schedules, dict.fromkeys(schedules, 1), stop=shown)
        left.set(xlim=(0, shown), xlabel='warm-up iteration')
        if mixed:  # the space below goes to the sources' legend
            left.xaxis.tick_top()
            left.xaxis.set_label_position('top')
        left.set_xticks([0, warm_up], ['0', f'{warm_up:,}'])
        axes.tick_params(labelleft=False, which='both')
    left.set_ylabel(_AXIS_NAMES[schedules[0].parameter])
    _add_legend(figure, axes, schedules, lines)

    lowest = axes
    for row, schedule in enumerate(mixed, 1):
        lowest.tick_params(labelbottom=False)
        lowest = figure.add_subplot(grid[row, -1], sharex=axes)
        legend_left = warm_up > 0 and len(schedule.sources) <= 4
        _plot_shares(lowest, schedule, units[schedule], legend_left)
        if len(schedules) > 1:
            lowest.set_title(as_text(schedule.name), size='small', loc='left')
    lowest.set_xlabel('epoch' if in_epochs else 'iteration')
    set_integer_ticks(lowest.xaxis, whole=axes.get_xlim()[1] >= 3)
    lengths = set(units.values())
    if in_epochs and len(lengths) == 1:
        length: Any = lengths.pop()
        upper = axes.secondary_xaxis(
            'top', functions=(lambda e: e * length, lambda i: i / length)
        )
        upper.set_xlabel('iteration')
        set_integer_ticks(upper.xaxis, ticks=6)


def _plot_curves(
    axes: Axes,
    schedules: Sequence[Schedule],
    units: dict[Schedule, int],
    stop: int | None = None,
) -> dict[str, Any]:
    """Plot every curve, and return the lines that belong in a legend, by label."""
    lines = {}
    for number, schedule in enumerate(schedules):
        curves = _highest_first(schedule)
        many = len(curves) > _MOST_IN_LEGEND
        for rank, (label, values) in enumerate(curves):
            style: dict[str, Any] = dict(color=f'C{rank}', lw=1.8)
            if len(schedules) > 1:  # a colour for each config; lower groups are faint
                label = '' if rank else schedule.name
                style = dict(lw=0.6, alpha=0.5) if rank else dict(lw=1.8)
                style['color'] = f'C{number}'
            elif many:
                label = ''
                style = dict(color=_colour_map()(1 - rank / (len(curves) - 1)), lw=1)
            shown = downsample_minmax(values[:stop])
            (line,) = axes.plot(shown / units[schedule], values[shown], **style)
            if label in lines:
                label = f'{label} ({number + 1})'
            if label:
                lines[label] = line
    return lines


def _add_legend(
    figure: Figure, axes: Axes, schedules: Sequence[Schedule], lines: dict[str, Any]
) -> None:
    if len(lines) > 1:
        labels = [as_text(label) for label in lines]
        columns = max(1, min(len(labels), 80 // (max(map(len, labels)) + 6)))
        style: dict[str, Any] = dict(ncols=columns, frameon=False)
        figure.legend(lines.values(), labels, loc='outside lower center', **style)
    elif not lines:
        labels = [label for label, _ in reversed(_highest_first(schedules[0]))]
        scale = ScalarMappable(Normalize(0, len(labels) - 1), _colour_map())
        bar = figure.colorbar(scale, ax=axes, pad=0.02, aspect=30)
        ticks = np.linspace(0, len(labels) - 1, 7).round().astype(int).tolist()
        bar.set_ticks(
            ticks, labels=[as_text(labels[tick]) for tick in ticks], size='x-small'
        )
        bar.ax.set_title(f'{len(labels)} groups', size='small', loc='left')


def _plot_shares(axes: Axes, schedule: Schedule, unit: int, legend_left: bool) -> None:
    shares = schedule.shares
    if shares is None:
        return
    layers = [np.append(values, values[-1]) for values in shares.by_source.values()]
    colours = sns.color_palette('Set2' if len(layers) <= 8 else 'husl', len(layers))
    areas = axes.stackplot(
        shares.edges / unit, layers, step='post', colors=colours, lw=0
    )
    axes.set(ylim=(0, 1), ylabel=f'share of\n{shares.of}')
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    names = [as_text(name) for name in shares.by_source]
    largest = sorted(np.argsort([-layer.sum() for layer in layers])[:12], reverse=True)
    legend = axes.legend(
        [areas[n] for n in largest],
        [names[n] for n in largest],
        loc='center right' if legend_left else 'center left',
        bbox_to_anchor=(0 if legend_left else 1, 0.5),
        ncols=1 + (len(largest) - 1) // 4,
        fontsize='small',
        frameon=False,
    )
    if legend_left:
        legend.set_in_layout(False)  # it has the warm-up panel's column
        axes.yaxis.tick_right()
        axes.yaxis.set_label_position('right')


def _highest_first(schedule: Schedule) -> list[tuple[str, np.ndarray]]:
    return sorted(schedule.curves.items(), key=lambda curve: -np.nanmax(curve[1]))


def _colour_map() -> Any:
    return mpl.colormaps['viridis_r']


def _short_warm_up(schedules: Sequence[Schedule]) -> int:
    """Return the length of the longest warm-up that is too short to see, or else 0."""
    limit = int(_SHORT_WARM_UP * max(map(len, schedules)))
    starts = (_highest_first(s)[0][1][: 4 * limit + 1] for s in schedules)
    peaks = [int(start.argmax()) for start in starts]  # 0 if it starts unknown
    return max((peak for peak in peaks if peak < limit), default=0)
