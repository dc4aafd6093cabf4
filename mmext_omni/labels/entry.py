"""What a config says about the labels of one source or set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Union

from ..compat.config import keys_lost_in_a_dump
from ..toolboxes.common.metainfo import clean_name
from ..utils.errors import ConfigError, check_choice, check_keys, error_context
from ..utils.settings import without_directives

if TYPE_CHECKING:
    from .naming import LabelNames

#: For each name: a new one, the several that it may mean, or ``None`` to drop it.
Renames = Mapping[str, Union[str, tuple[str, ...], None]]
#: The value of ``absent`` for every class that a dataset does not label.
ALL = 'all'


@dataclass(frozen=True)
class DatasetEntry:
    """A dataset of the run, with the keys that describe its labels.

    Args:
        name: The dataset's column in the table of classes.
        title: What messages call the dataset.
        task: The task that the dataset is routed to.
        dataset: A config, an object, or ``None`` for a loader that shows no dataset.
        labels, background, absent, compete: The entry's keys of these names, as the
            user gave them.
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
        dropped_reduce_zero_label: Whether ``like`` left out that setting.
    """

    name: str
    title: str
    task: str
    dataset: object
    labels: object = None
    background: object = None
    absent: object = None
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
    dropped_reduce_zero_label: bool = False

    def __post_init__(self) -> None:
        read_renames(self.labels)
        check_choice('compete', self.compete, ('all', 'own', None))
        if not (
            self.background is False or isinstance(self.background, (str, type(None)))
        ):
            raise ConfigError(
                f"background is {self.background!r}. Give one class's name, or False."
            )
        if self.keeps_numbers and (
            self.background or self.absent_names not in (ALL, ())
        ):
            raise ConfigError(
                "background and absent go by names, which labels='own' does not use. "
                'Remove one or the other.'
            )
        read_absent(self.absent)

    @property
    def keeps_numbers(self) -> bool:
        """Whether the dataset's label numbers are used as they are."""
        return self.labels == 'own'

    @property
    def renames(self) -> Renames:
        """The new name of each renamed class, or ``None`` for a dropped class."""
        return read_renames(self.labels)

    @property
    def absent_names(self) -> str | tuple[str, ...]:
        """The classes that do not occur in the dataset, or ``ALL``."""
        return read_absent(self.absent)

    def background_among(self, naming: LabelNames) -> tuple[str, ...]:
        """Return the names in a dataset's masks that mean none of its others."""
        names = naming.names or ()
        if self.background is None and naming.target == 'pixels':
            kept = (name for name in names if self.renames.get(name, name))
            return tuple(filter(is_usual_background, kept))
        if not self.background:
            return ()
        if naming.target not in ('pixels', None):
            raise ConfigError(
                f'background is for masks, and this dataset labels {naming.target}. '
                'Remove it.'
            )
        name = clean_name(self.background)
        with error_context('background'):
            check_keys('class', [name], names)
        if self.renames.get(name, name) is None:
            raise ConfigError(
                f'{name!r} is its background, but labels drops it. Say only one.'
            )
        return (name,)


def is_usual_background(name: str) -> bool:
    """Return whether a class of masks is a background, if the config does not say."""
    return name.strip('_').lower() == 'background'


def read_absent(absent: Any) -> str | tuple[str, ...]:
    """Return ``ALL`` or the names that ``absent`` gives, and refuse any other form."""
    if absent is None or absent == ALL:
        return absent or ()
    names = (
        [absent] if isinstance(absent, str) else absent
    )  # ('boat') without its comma
    if not _is_names(names):
        raise ConfigError(f"absent is {absent!r}. Give a list of classes, or 'all'.")
    return tuple(map(clean_name, names))


def _is_names(value: object) -> bool:
    return isinstance(value, (list, tuple)) and all(isinstance(n, str) for n in value)


def single_renames(renames: Renames) -> dict[str, str]:
    """Return those of ``renames`` that give a class one new name."""
    return {old: new for old, new in renames.items() if new and isinstance(new, str)}


def read_renames(labels: Any) -> Renames:
    """Return what ``labels`` renames or drops, and refuse any other form of it.

    >>> read_renames(dict(automobile='car', tree=None, pet=['cat', 'dog']))
    {'automobile': 'car', 'tree': None, 'pet': ('cat', 'dog')}
    """
    if is_pairs(labels):
        labels = dict(labels)
    if not isinstance(labels, Mapping):
        check_choice('labels, unless a dict,', labels, ('by_name', 'own', None))
        return {}
    renames: dict[str, Any] = {}
    for old, new in without_directives(labels).items():
        if isinstance(new, (str, type(None))):
            renames[clean_name(old)] = clean_name(new) if new else new
        elif new and _is_names(new):
            names = tuple(dict.fromkeys(map(clean_name, new)))
            renames[clean_name(old)] = names if len(names) > 1 else names[0]
        else:
            raise ConfigError(
                f'labels has {new!r} for {old!r}. Give a name, a tuple of the names '
                'that it may mean, or None.'
            )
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
