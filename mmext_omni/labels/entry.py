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
        name: Its column in the table of classes.
        title: How messages speak of it.
        task: The task that it goes to.
        dataset: A config, an object, or ``None`` for a loader that shows none.
        labels, compete: As the user gave them.
        scope: The toolbox among whose names its config is built.
        is_main: Whether it is ``train_dataloader``, or the stock set of a loop.
        is_main_of_task: Whether it is the main source of its task.
        is_set: Whether it is scored.
        is_ready: Whether it is in a loader that is built, so that its rows are fixed.
        voids: The ``ignore_index`` of the metrics that score it.
        chose_classes: Whether the ``classes`` in its config were written for it, and so
            choose among the names in its files.
        copied_names: Whether ``like`` copied its names from other ``'files'``, or even
            from another ``'folder'``.
        copied_type: Whether ``like`` copied its ``type`` from a dataset of other files.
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
        """Whether its numbers are to be used as they are."""
        return self.labels == 'own'

    @property
    def renames(self) -> Renames:
        """The new name of each class that it renames, or ``None`` for one it drops."""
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
    for old, new in (renames := without_directives(labels)).items():
        if not isinstance(new, (str, type(None))):
            raise ConfigError(f'labels has {new!r} for {old!r}. Give a name, or None.')
    return {clean_name(old): new and clean_name(new) for old, new in renames.items()}


def is_pairs(labels: object) -> bool:
    """Whether ``labels`` is a list of ``(old, new)``, for names that cannot be keys."""
    items = labels if isinstance(labels, (list, tuple)) else ()
    return bool(items) and all(
        isinstance(one, (list, tuple)) and len(one) == 2 and isinstance(one[0], str)
        for one in items
    )


def spell_renames(renames: Renames) -> str:
    """Return a value of ``labels`` that can be pasted into a config.

    >>> print(spell_renames({'a': 'b'}), spell_renames({"kid's": None}))
    {'a': 'b'} [("kid's", None)]
    """
    return repr([*renames.items()] if keys_lost_in_a_dump(renames) else {**renames})
