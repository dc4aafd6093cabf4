"""Draws the study's main result, for the README."""

import numpy as np
from matplotlib.figure import Figure

COLOURS = {
    'plain merge': '#d9822b',
    'merge with mmext_omni': '#2b6cb0',
    'all classes labelled in both': '#b4bac2',
}


def draw(scores, path):
    """`scores` has, for each model, the seeds' scores of each way in `COLOURS`."""
    figure = Figure(figsize=(9, 3.6), layout='constrained')
    axes, places = figure.subplots(), np.arange(len(scores))
    for number, (way, colour) in enumerate(COLOURS.items()):
        seeds = np.array([of_model[number] for of_model in scores.values()])
        bars = axes.bar(
            places + 0.27 * (number - 1),
            seeds.mean(1),
            0.25,
            yerr=seeds.std(1, ddof=1),
            error_kw=dict(linewidth=1),
            color=colour,
            label=way,
        )
        axes.bar_label(bars, fmt='%.0f', padding=1)
    axes.set_xticks(places, scores)
    axes.set(ylabel='AP50, or mIoU for the segmentor', ylim=(0, 100))
    axes.spines[['top', 'right']].set_visible(False)
    figure.legend(loc='outside upper center', ncols=len(COLOURS), frameon=False)
    figure.savefig(path, dpi=130)
