"""Finds out what the numbers of one dataset stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..toolboxes.common.formats import format_of
from ..toolboxes.common.keypoints import names_in
from ..toolboxes.common.metainfo import clean_name, metainfo_of
from ..utils.errors import ConfigError, quote_some
from ..utils.settings import Settings
from .entry import DatasetEntry, spell_renames

#: A dataset has this attribute once its labels, and its metainfo, are the model's.
RENUMBERED = '_has_model_classes'


@dataclass(frozen=True)
class LabelNames:
    """The names of a dataset's labels.

    Args:
        metainfo: The dataset's metainfo, with the names in the order of the labels.
        names: The name of each label. ``None`` if the names are unknown, and ``()`` if
            the dataset has no labels.
        listed: The names in the dataset's config, if they decide what is loaded.
        left_out: The names in the dataset's files that are not loaded.
        placeholders: The names that a labelling tool added, and that label nothing.
        aliases: What the files call each label, where the config has other words.
        is_from_files: Whether the files hold names, and not only numbers.
        target: What carries the labels, as in ``DatasetFormat``.
    """

    metainfo: Settings
    names: tuple[str, ...] | None
    listed: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    placeholders: frozenset[str] = frozenset()
    aliases: tuple[str, ...] = ()
    is_from_files: bool = False
    target: str | None = None

    @property
    def is_respelt(self) -> bool:
        """Whether the files spell a name differently, as with a space at its end."""
        spelt = self.metainfo.get('classes', self.names)
        return self.is_from_files and tuple(spelt or ()) != self.names

    @classmethod
    def of(cls, metainfo: Settings, target: str | None = None) -> LabelNames:
        """Return the names that ``metainfo`` lists, without reading any file."""
        names = names_in(metainfo)
        return cls(metainfo, names, names or (), target=target)


def name_loaded(dataset: Any) -> LabelNames:
    """Return the names of a dataset that has read its annotations."""
    format = format_of(dataset)
    as_listed = LabelNames.of(metainfo_of(dataset), format.target)
    if getattr(dataset, RENUMBERED, False):
        return as_listed
    if format.is_unlabelled(dataset):
        return replace(as_listed, names=())
    metainfo = format.true_metainfo(dataset)
    names, is_from_files = names_in(metainfo), format.has_names_in_files(dataset)
    return replace(
        as_listed, metainfo=metainfo, names=names, is_from_files=is_from_files
    )


def name_unloaded(dataset: Any, entry: DatasetEntry) -> LabelNames:
    """Read the names in a dataset's files, and set it up to load the right ones."""
    format = format_of(dataset)
    as_listed = LabelNames.of(metainfo_of(dataset), format.target)
    if format.is_unlabelled(dataset):
        return replace(as_listed, names=())
    found = format.read_names(dataset)
    if found is None:
        return as_listed

    # A detection dataset's config picks among the classes in its files. Any other
    # dataset has them all.
    picks = format.target == 'boxes'
    in_files = tuple(map(clean_name, found.names))
    covers_files = entry.is_main_of_task and set(in_files) <= set(as_listed.listed)
    is_chosen = entry.is_main or entry.chose_classes or covers_files
    is_meant = is_chosen if picks else not entry.copied_names
    listed = as_listed.listed if is_meant or entry.keeps_numbers else ()
    to_load = list(found.names)
    if listed:
        renamed = [name for name, new in entry.renames.items() if new and picks]
        wanted = _with_spellings(listed, renamed, found.names)
        to_load = format.in_stock_order(found.names, wanted)
    format.load_only(dataset, to_load)

    metainfo = metainfo_of(dataset)
    names = names_in(metainfo) or ()
    others = tuple(name for name in dict.fromkeys(in_files) if name not in set(names))
    if picks and not entry.keeps_numbers:
        _check_left_out(others, in_files, listed, entry)
    placeholders = map(clean_name, found.placeholders)
    is_retitled = bool(others) and not picks and len(in_files) == len(names)
    return LabelNames(
        metainfo,
        names,
        listed if picks or set(listed) & set(names) else (),
        left_out=others if picks else (),
        placeholders=frozenset(n for n in placeholders if in_files.count(n) == 1),
        aliases=in_files if is_retitled else (),
        is_from_files=True,
        target=format.target,
    )


def _with_spellings(
    listed: Sequence[str], renamed: Sequence[str], in_files: Sequence[Any]
) -> list[Any]:
    """Extend a config's list with the files' spellings of it and of ``renamed``."""
    wanted, known = {*listed, *renamed}, set(listed)
    more = [
        name for name in in_files if name not in known and clean_name(name) in wanted
    ]
    return [*listed, *more]


def _check_left_out(
    left_out: Sequence[str],
    in_files: Sequence[str],
    listed: Sequence[str],
    entry: DatasetEntry,
) -> None:
    """Refuse a list of classes that would lose objects through a misspelling."""
    by_casefold = {name.casefold(): name for name in listed}
    for name in left_out:
        if (meant := by_casefold.get(name.casefold())) and name not in entry.renames:
            raise ConfigError(
                f'its files have the class {name!r}, where its config lists {meant!r}, '
                f'so those objects would vanish. Write '
                f'labels={spell_renames({name: meant})}, or '
                f'labels={spell_renames({name: None})} to leave them out.'
            )
    if left_out and set(left_out) == set(in_files):
        raise ConfigError(
            f'its config lists the classes {quote_some(listed)}, but its files have '
            f'only {quote_some(left_out)}. Give its dataset those, as '
            'metainfo=dict(classes=...).'
        )
