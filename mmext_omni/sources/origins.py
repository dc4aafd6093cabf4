"""Says in words where each source's samples come from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..labels.entry import read_renames
from ..settings import setting, type_name
from ..toolboxes.common.datasets import leaves, paths_of
from .like import LIKE
from .parse import is_dataloader_dict
from .recipes import has_recipe_of, recipe_of


class Origin(NamedTuple):
    """A source's dataset, whose recipe it has, and how its labels are mapped."""

    source: str
    dataset: str
    recipe: str
    labels: str


def origins_of(entries: Mapping[str, object]) -> list[Origin]:
    """From the dataloader dicts by name, main first."""
    (main_name, main), *others = entries.items()
    origins = [Origin(main_name, describe_dataset(main), 'own', _labels(main))]
    for name, entry in others:
        note, recipe = setting(entry, LIKE), 'own'
        if has_recipe_of(main, entry):
            recipe = f"{main_name}'s"
        elif note and not (recipe_of(entry) and 'pipeline' in note['wrote']):
            recipe = f"{note['like']}'s"
        origins.append(Origin(name, describe_dataset(entry), recipe, _labels(entry)))
    return origins


def describe_dataset(entry: object) -> str:
    """The class of a loader's dataset, and the first path that it reads."""
    if (dataset := setting(entry, 'dataset')) is None:
        return 'a ready loader'
    first, *others = leaves(dataset)
    words = [type_name(first), *list(paths_of(first).values())[:1]]
    return ' '.join(words) + f' and {len(others)} more' * bool(others)


def _labels(entry: object) -> str:
    labels = setting(entry, 'labels') if is_dataloader_dict(entry) else None
    if labels == 'own':
        return 'own'
    renames = read_renames(labels)
    changes = [f'{a} -> {b}' if b else f'{a} dropped' for a, b in renames.items()]
    more = [f'and {len(changes) - 3} more'] * (len(changes) > 3)
    return ', '.join(['by name', *changes[:3], *more])
