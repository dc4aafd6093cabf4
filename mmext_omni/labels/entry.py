"""What a config says about the labels of one source or set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..compat.config import keys_lost_in_a_dump
from ..toolboxes.common.metainfo import clean_name
from ..utils.errors import ConfigError, check_choice
from ..utils.settings import without_directives

Renames = Mapping[str, 'str | None']


@dataclass(frozen=True)
class DatasetEntry:
    """A dataset of the run, with the keys that describe its labels.

    Args:
        name: The dataset's column in the table of classes.
        title: What messages call the dataset.
        task: The task that the dataset is routed to.
        dataset: A config, an object, or ``None`` for a loader that shows no dataset.
        labels, compete: The entry's keys of these names, as the user gave them.
        scope: The toolbox in whose scope the dataset is built.
        is_main: Whether this is ``train_dataloader``, or the main set of a loop.
        is_main_of_task: Whether this is the main source of its task.
        is_set: Whether the dataset is scored, and not trained on.
        is_ready: Whether the dataset is in a built loader, so that its rows are fixed.
        voids: The ``ignore_index`` of the metrics that score the dataset.
        chose_classes: Whether the user wrote ``classes`` for this dataset, so that
            they select among the names in its files.
        copied_names: ``'files'`` if ``like`` copied the class names from a dataset of
            other files, and ``'folder'`` if those are even in another folder.
        copied_type: Whether ``like`` copied the ``type`` from a dataset of other files.
        zero_is_unclear: Whether ``like`` left out a ``reduce_zero_label=True``.
    """

    name: str
    title: str
    task: str
    dataset: object
    labels: object = None
    compete: object = None
    scope: str | None = None
    is_main: bool = False
    is_main_of_task: bool = False
    is_set: bool = False
    is_ready: bool = False
    voids: tuple[int, ...] = ()
    chose_classes: bool = False
    copied_names: str | None = None
    copied_type: bool = False
    zero_is_unclear: bool = False

    def __post_init__(self) -> None:
        read_renames(self.labels)
        check_choice('compete', self.compete, ('all', 'own', None))

    @property
    def keeps_numbers(self) -> bool:
        """Whether the dataset's label numbers are used as they are."""
        return self.labels == 'own'

    @property
    def renames(self) -> Renames:
        """The new name of each renamed class, or ``None`` for a dropped class."""
        return read_renames(self.labels)


def read_renames(labels: Any) -> Renames:
    """Return what ``labels`` renames or drops, and refuse any other form of it.

    >>> read_renames(dict(automobile='car', tree=None))
    {'automobile': 'car', 'tree': None}
    """
    if is_pairs(labels):
        labels = dict(labels)
    if not isinstance(labels, Mapping):
        check_choice('labels, unless a dict,', labels, ('by_name', 'own', None))
        return {}
    renames: dict[str, str | None] = {}
    for old, new in without_directives(labels).items():
        if not isinstance(new, (str, type(None))):
            raise ConfigError(f'labels has {new!r} for {old!r}. Give a name, or None.')
        renames[clean_name(old)] = clean_name(new) if new else new
    return renames


def is_pairs(labels: object) -> bool:
    """Return whether ``labels`` is a list of ``(old, new)`` pairs.

    That form is for names that cannot be keys of a config.
    """
    items = labels if isinstance(labels, (list, tuple)) else ()
    return bool(items) and all(
        isinstance(pair, (list, tuple)) and len(pair) == 2 and isinstance(pair[0], str)
        for pair in items
    )


def spell_renames(renames: Renames) -> str:
    """Return a value of ``labels`` that can be pasted into a config.

    >>> print(spell_renames({'a': 'b'}), spell_renames({"kid's": None}))
    {'a': 'b'} [("kid's", None)]
    """
    return repr([*renames.items()] if keys_lost_in_a_dump(renames) else {**renames})
