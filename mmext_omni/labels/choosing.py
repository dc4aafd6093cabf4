"""Makes a task's list of classes from ``train_cfg.classes`` and its sources' names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Union

from ..toolboxes.common.keypoints import kind_of
from ..toolboxes.common.metainfo import clean_name
from ..utils.errors import ConfigError, check_keys, error_context
from ..utils.settings import to_builtin, without_directives
from .class_list import ClassList
from .entry import ALL, Renames, single_renames, spell_renames
from .naming import LabelNames

UNION = 'union'
#: ``None`` for main's classes, ``UNION``, or the names themselves.
Choice = Union[str, tuple[str, ...], None]


class SourceNames(NamedTuple):
    """The names of one training dataset, and what its ``labels`` make of them."""

    naming: LabelNames
    renames: Renames
    keeps_numbers: bool = False
    background: tuple[str, ...] = ()
    absent: str | tuple[str, ...] = ()

    @property
    def labelled(self) -> list[str]:
        """The model's names for what the dataset labels, in its order."""
        names: list[str] = []
        for name in self.naming.names or ():
            new = self.renames.get(name, name)
            if new and name not in self.naming.placeholders:
                names += new if isinstance(new, tuple) else [new]
        return list(dict.fromkeys(names))

    def needs_background_class(self, all_names: Collection[str]) -> bool:
        """Return whether none of ``all_names`` could be what its background shows."""
        return self.absent == ALL or set(all_names) <= {*self.labelled, *self.absent}


def read_choices(
    classes: object, groups: Mapping[str, Collection[str]]
) -> dict[str, Choice]:
    """Return what ``train_cfg.classes`` says for each group of tasks that share a head.

    Args:
        classes: ``train_cfg.classes``, as the user gave it.
        groups: The tasks of each group, by its first task. The main task comes first.
    """
    tasks = [task for group in groups.values() for task in group]
    if isinstance(classes, Mapping):
        by_task = without_directives(classes)
        with error_context('classes'):
            check_keys('task', by_task, tasks)
    elif isinstance(classes, str):
        by_task = dict.fromkeys(tasks, classes)
    else:
        by_task = {tasks[0]: classes}
    choices = {}
    for first, group in groups.items():
        stated = {
            t: _read_choice(by_task[t]) for t in group if by_task.get(t) is not None
        }
        if len(set(stated.values())) > 1:
            raise ConfigError(
                f'classes differs between the tasks {", ".join(map(repr, stated))}, '
                'which share a head. Give it for one of them.'
            )
        choices[first] = next(iter(stated.values()), None)
    return choices


def _read_choice(value: Any) -> Choice:
    value = to_builtin(value)
    if isinstance(value, str) and value == UNION:
        return UNION
    is_list = isinstance(value, (list, tuple)) and bool(value)
    if not is_list or not all(isinstance(name, str) and name.strip() for name in value):
        raise ConfigError(
            f"classes is {value!r}. Give 'union', a list of names, or a dict with one "
            'of those for each task.'
        )
    names = tuple(map(clean_name, value))
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f'classes lists {twice[0]!r} twice. Remove one.')
    return names


def choose_classes(
    choice: Choice, contributions: Sequence[SourceNames], void: int
) -> ClassList:
    """Return a task's classes. The first of ``contributions`` is its main source's."""
    main, main_renames = contributions[0].naming, contributions[0].renames
    kind = kind_of(main.metainfo)
    alike = [c for c in contributions if kind_of(c.naming.metainfo) is kind]
    traits: dict[str, Any] = {}
    for source in reversed(alike):  # so that the first source wins
        if source.naming is main:
            traits.update(kind.traits(main.metainfo, {}))
        traits.update(
            kind.traits(source.naming.metainfo, single_renames(source.renames))
        )

    if isinstance(choice, tuple):
        names = list(choice)
    else:
        names = _names_of_main(contributions[0])
        if choice == UNION:
            names = _united(names, alike[1:], main.aliases)
        names = kind.in_head_order(names, traits)
    if tuple(names) != main.names:  # the stock loop would accept main's names
        kind.check_complete(names, traits)
    classless = [name for name in contributions[0].background if name not in names]
    main_renames = {**dict.fromkeys(classless), **main_renames}
    return ClassList(tuple(names), main, traits, main_renames, choice is not None, void)


def _names_of_main(main: SourceNames) -> list[str]:
    naming = main.naming
    if main.keeps_numbers:
        names = list(naming.names or ())
    else:
        names = _renamed(naming, main.renames)
    coarse = [new for new in main.renames.values() if isinstance(new, tuple)]
    present = {*names, *(naming.names or ())}
    more = dict.fromkeys([*naming.listed, *(name for new in coarse for name in new)])
    return names + [name for name in more if name not in present]


def _united(
    names: list[str], sources: Sequence[SourceNames], aliases: Sequence[str]
) -> list[str]:
    """Add each source's new names. A background that shows known classes is not one."""
    foreground = {*names}
    for source in sources:
        foreground.update(set(source.labelled) - set(source.background))
    for source in sources:
        known = {*names, *aliases}
        if not source.needs_background_class(foreground):
            known.update(source.background)
        added = [name for name in source.labelled if name not in known]
        _refuse_other_case(added, names)
        names = names + added
    return names


def _refuse_other_case(added: Sequence[str], names: Sequence[str]) -> None:
    by_casefold = {name.casefold(): name for name in names}
    for name in added:
        if known := by_casefold.get(name.casefold()):
            raise ConfigError(
                f"classes='union' would make two classes of {known!r} and {name!r}. To "
                f'merge them, give the source of the second labels='
                f'{spell_renames({name: known})}. To keep both, list them in '
                'classes=[...].'
            )


def _renamed(main: LabelNames, renames: Renames) -> list[str]:
    """Return main's names as the stock loop numbers them.

    A renamed class keeps its place. So does one that is dropped or merged.
    """
    old_names = main.names or ()
    names = []
    taken = {name for name in old_names if not renames.get(name)}
    # A name that stands twice in the files is one class, unless it is listed twice.
    unlisted = set(old_names) - main.placeholders - set(main.listed)
    unlisted -= {name for name in renames if main.listed}  # loaded just to be renamed
    places = Counter(main.listed) + Counter(unlisted)
    for name in old_names:
        new = renames.get(name)
        if isinstance(
            new, tuple
        ):  # a coarse label gives its place to one of its classes
            new = next((member for member in new if member not in taken), None)
        if new and new not in taken:
            names.append(new)
            taken.add(new)
        elif places[name] > 0:
            names.append(name)
        places[name] -= 1
    return names
