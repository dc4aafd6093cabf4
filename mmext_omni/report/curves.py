"""Takes each source's loss and samples, and the LR, from a history or the log."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..state.train_history import JOINT, Stretch
from ..utils.settings import Settings

#: Values by iteration, in rising order.
Curve = dict[int, float]
#: The name of a run's only source, which the log does not tell.
MAIN = 'main'


class Curves(NamedTuple):
    """Losses and samples by source, and learning rates by their key."""

    losses: dict[str, Curve]
    samples: dict[str, Curve]
    rates: dict[str, Curve]


def training_curves(lines: Sequence[Settings], stretches: Iterable[Stretch]) -> Curves:
    """Join the log's ``lines`` of the jobs without a history to the others'."""
    curves = Curves(loss_curves(lines), sample_curves(lines), rate_curves(lines))
    for stretch in stretches:
        means = {name: losses.mean for name, losses in stretch.losses.items()}
        _add_points(curves.losses, stretch.last, means)
        _add_points(curves.samples, stretch.last, stretch.samples)
        _add_points(curves.rates, stretch.last, stretch.rates)
    for key, curve in list(curves.rates.items()):
        of_first_group = curves.rates.get(key.replace('base_', ''))
        if key.endswith('base_lr') and curve == of_first_group:
            del curves.rates[key]
    return Curves(
        *({n: dict(sorted(c.items())) for n, c in kind.items()} for kind in curves)
    )


def _add_points(
    curves: dict[str, Curve], iteration: int, values: Mapping[str, float | None]
) -> None:
    for name, value in values.items():
        if value is not None:
            curves.setdefault(name, {})[iteration] = value


def sources_in(line: Settings) -> dict[str, str]:
    """Return each source's name and the suffix of its keys: ``/web`` or ``.web``."""
    endings = (
        key.removeprefix('passes') for key in line if re.match('passes[/.]', key)
    )
    return {ending[1:]: ending for ending in endings}


def loss_curves(lines: Sequence[Settings]) -> dict[str, Curve]:
    """Return each source's loss, in the stretches in which it was trained on."""
    curves: dict[str, Curve] = defaultdict(dict)
    for former, line in zip([{}, *lines], lines):
        for name, key in _loss_keys(line, former).items():
            if key in line:
                curves[name][line['iter']] = line[key]
    return dict(curves)


def _loss_keys(line: Settings, former: Settings) -> dict[str, str]:
    """Return the key of each source's loss, if that is new since the line ``former``.

    The log repeats a key's last value for ever, even under another mix.
    """
    if not (sources := sources_in(line)):
        return {MAIN: 'loss'}

    def moved(key: str) -> bool:
        return key in line and line[key] != former.get(key, 0)

    main = next(iter(sources))
    keys = {}
    drawn = {n for n, end in sources.items() if moved(f'samples{end}')}
    for name, end in sources.items():
        if name not in drawn and f'samples{end}' in line:
            continue
        if moved(f'loss{end}') or line.get(f'loss{end}') == 0:
            keys[name] = f'loss{end}'
        elif name == main and (name in drawn or f'loss{end}' not in line):
            keys[name] = 'loss'  # as under `RatioMix`
    is_joint = drawn - {main} and set(keys.values()) <= {'loss'}
    return {JOINT: 'loss'} if is_joint else keys


def sample_curves(lines: Sequence[Settings]) -> dict[str, Curve]:
    """Return the samples consumed so far, by source."""
    curves: dict[str, Curve] = defaultdict(dict)
    for line in lines:
        for name, end in sources_in(line).items():
            if (samples := line.get(f'samples{end}')) is not None:
                curves[name][line['iter']] = samples
    return dict(curves)


def rate_curves(lines: Sequence[Settings]) -> dict[str, Curve]:
    """Return each optimizer's ``lr``, and any ``base_lr``, by key."""
    curves: dict[str, Curve] = defaultdict(dict)
    for line in lines:
        endings = tuple(sources_in(line).values())
        for key, value in line.items():
            if re.fullmatch(r'([^/]+\.)?(base_)?lr', key) and not key.endswith(endings):
                curves[key][line['iter']] = value
    return dict(curves)
