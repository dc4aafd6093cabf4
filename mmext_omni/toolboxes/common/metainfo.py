"""Reads and writes the part of a dataset's ``metainfo`` that follows its classes."""

from __future__ import annotations

import colorsys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from ...utils.errors import ConfigError
from ...utils.settings import Settings

#: What a metainfo says of each name besides its number, such as its colour.
Traits = Mapping[str, Mapping[str, Any]]
_GOLDEN_ANGLE = 0.381966


def clean_name(name: object) -> str:
    r"""Return a name without the differences that only its editor or file system made.

    >>> clean_name(' cafe\u0301\n') == 'caf\xe9'
    True
    """
    return unicodedata.normalize('NFC', str(name)).strip()


def metainfo_of(dataset: object) -> dict[str, Any]:
    """Return the ``metainfo`` of any dataset, or ``{}``."""
    metainfo = getattr(dataset, 'metainfo', None)
    return dict(metainfo) if isinstance(metainfo, Mapping) else {}


class ClassMetainfo:
    """Reads and writes ``classes``, ``palette``, and the thing and stuff classes."""

    noun, plural = 'class', 'classes'

    def names(self, metainfo: Settings) -> tuple[str, ...] | None:
        """Return the name of each label, or ``None`` if ``metainfo`` has none."""
        names = metainfo.get('classes')
        if isinstance(names, str):  # ('car') without its comma
            names = [names]
        return None if names is None else tuple(map(clean_name, names))

    def traits(self, metainfo: Settings, renames: Mapping[str, str]) -> Traits:
        """Return each name's traits, under its new name if ``renames`` has one."""
        names = self.names(metainfo) or ()
        palette = metainfo.get('palette')
        colours = (
            dict(zip(names, palette)) if isinstance(palette, (list, tuple)) else {}
        )
        stuff = set(map(clean_name, metainfo.get('stuff_classes') or ()))
        return {
            renames.get(name, name): dict(colour=colours.get(name), stuff=name in stuff)
            for name in reversed(names)
        }

    def check_same(self, name: str, traits: Settings, models: Settings) -> None:
        """Refuse a class that means something else in the model."""
        if traits['stuff'] != models['stuff']:
            here = 'stuff' if traits['stuff'] else 'a thing'
            there = 'stuff' if models['stuff'] else 'a thing'
            raise ConfigError(
                f'{name!r} is {here} here, and {there} in the model. Rename it or drop '
                f'it, as in labels={{{name!r}: None}}.'
            )

    def check_complete(self, names: Sequence[str], traits: Traits) -> None:
        """Refuse a list of names that no model could be trained in."""
        ordered = self.in_head_order(names, traits)
        if ordered != list(names):
            raise ConfigError(
                f'a panoptic head numbers things before stuff. Write classes={ordered}.'
            )

    def in_head_order(self, names: Sequence[str], traits: Traits) -> list[str]:
        """Put things before stuff, as panoptic heads number them."""
        return sorted(names, key=lambda name: traits.get(name, {}).get('stuff', False))

    def with_names(
        self, metainfo: Settings, names: Sequence[str], traits: Traits
    ) -> dict[str, Any]:
        """Return ``metainfo`` as it would be for these names, in this order."""
        result = dict(metainfo, classes=tuple(names))
        known = [traits.get(name, {}) for name in names]
        if metainfo.get('palette') is not None:
            colours = (trait.get('colour') for trait in known)
            result['palette'] = [
                _colour(label) if colour is None else colour
                for label, colour in enumerate(colours)
            ]
        stuff = tuple(name for name, trait in zip(names, known) if trait.get('stuff'))
        if stuff or 'stuff_classes' in metainfo:
            things = tuple(name for name in names if name not in stuff)
            result.update(thing_classes=things, stuff_classes=stuff)
        if metainfo.get('dataset_type') in ('VOC2007', 'VOC2012'):
            result['dataset_type'] = None  # or VOCMetric would print VOC's own names
        return result


def _colour(label: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(label * _GOLDEN_ANGLE % 1, 0.8, 0.9)
    return tuple(round(255 * part) for part in rgb)


CLASSES = ClassMetainfo()
