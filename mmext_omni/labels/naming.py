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
        metainfo: The dataset's, with its names in the order of its labels.
        names: The name of each label. ``None`` if nothing tells them, and ``()`` if it
            has no labels.
        listed: The names in its config, if those decide what it loads.
        left_out: The names in its files that it does not load.
        placeholders: The names that a labelling tool added, and that label nothing.
        aliases: What its files call each label, where the config has other words.
        is_from_files: Whether its files hold names, and not only numbers.
        target: What carries its labels, as in ``DatasetFormat``.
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
        """Whether its files spell a name otherwise, as with a space at its end."""
        spelt = self.metainfo.get('classes', self.names)
        return self.is_from_files and tuple(spelt or ()) != self.names

    @classmethod
    def of(cls, metainfo: Settings, target: str | None = None) -> LabelNames:
        """Take a metainfo at its word."""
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
    if (found := format.read_names(dataset)) is None:
        return as_listed

    # A detector's config picks among the classes. Others have all that their files do.
    picks = format.target == 'boxes'
    in_files = tuple(map(clean_name, found.names))
    covers_files = entry.is_main_of_task and set(in_files) <= set(as_listed.listed)
    is_chosen = entry.is_main or entry.chose_classes or covers_files
    is_meant = is_chosen if picks else not entry.copied_names
    own_list = as_listed.listed if is_meant or entry.keeps_numbers else ()
    to_load = list(found.names)
    if own_list:
        renamed = [name for name, new in entry.renames.items() if new and picks]
        wanted = _with_spellings(own_list, renamed, found.names)
        to_load = format.in_stock_order(found.names, wanted)
    format.load_only(dataset, to_load)

    names = names_in(metainfo := metainfo_of(dataset)) or ()
    others = tuple(name for name in dict.fromkeys(in_files) if name not in set(names))
    if picks and not entry.keeps_numbers:
        _check_left_out(others, in_files, own_list, entry)
    placeholders = map(clean_name, found.placeholders)
    return LabelNames(
        metainfo,
        names,
        own_list if picks or set(own_list) & set(names) else (),
        left_out=others if picks else (),
        placeholders=frozenset(n for n in placeholders if in_files.count(n) == 1),
        aliases=in_files
        if others and not picks and len(in_files) == len(names)
        else (),
        is_from_files=True,
        target=format.target,
    )


def _with_spellings(
    own_list: Sequence[str], renamed: Sequence[str], in_files: Sequence[Any]
) -> list[Any]:
    """Add to a config's list how the files spell its names, and ``renamed``."""
    wanted, known = {*own_list, *renamed}, set(own_list)
    more = [
        name for name in in_files if name not in known and clean_name(name) in wanted
    ]
    return [*own_list, *more]


def _check_left_out(
    left_out: Sequence[str],
    in_files: Sequence[str],
    own_list: Sequence[str],
    entry: DatasetEntry,
) -> None:
    """Refuse a list that loses objects by a slip of the pen."""
    by_letters = {name.casefold(): name for name in own_list}
    for name in left_out:
        if (meant := by_letters.get(name.casefold())) and name not in entry.renames:
            raise ConfigError(
                f'its files have the class {name!r}, where its config lists {meant!r}, '
                f'so those objects would vanish. Write '
                f'labels={spell_renames({name: meant})}, or '
                f'labels={spell_renames({name: None})} to leave them out.'
            )
    if left_out and set(left_out) == set(in_files):
        raise ConfigError(
            f'its config lists the classes {quote_some(own_list)}, but its files have only '
            f'{quote_some(left_out)}. Give its dataset those, as '
            'metainfo=dict(classes=...).'
        )
