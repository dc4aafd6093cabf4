"""The classes of one task, and the way from a dataset's labels to them."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..toolboxes.common.keypoints import kind_of, names_in
from ..toolboxes.common.metainfo import ClassMetainfo, Traits
from ..toolboxes.common.renumbering import DEFAULT_VOID, DROPPED, Renumbering
from ..utils.errors import ConfigError, check_keys, error_context, quote_some
from ..utils.settings import Settings
from .entry import Renames, is_usual_background, single_renames, spell_renames
from .naming import LabelNames

_MOST_TO_PASTE = 150


@dataclass(frozen=True)
class ClassList:
    """The classes that a task's model predicts, in the order of its outputs.

    Args:
        names: The classes, or the keypoints of a pose model.
        main: The label names of the task's main source.
        traits: What the datasets' metainfo says of each name.
        main_renames: The main source's ``labels``.
        is_chosen: Whether ``train_cfg.classes`` chooses this task's classes.
        void: The label of the pixels that the model's loss ignores.
        voids: The labels that the metrics of the task's main sets ignore.
        knows_main: If ``False``, ``main`` is only a checkpoint's naming, or a set's.
        never_labelled: The classes that no training source labels.
        backgrounds: The names that training sources give as their ``background``.
    """

    names: tuple[str, ...]
    main: LabelNames
    traits: Traits = field(default_factory=dict)
    main_renames: Renames = field(default_factory=dict)
    is_chosen: bool = False
    void: int = DEFAULT_VOID
    voids: tuple[int, ...] = ()
    knows_main: bool = True
    never_labelled: frozenset[str] = frozenset()
    backgrounds: frozenset[str] = frozenset()

    @property
    def kind(self) -> ClassMetainfo:
        """The reader and writer of this list's metainfo: of classes or of keypoints."""
        return kind_of(self.main.metainfo)

    @cached_property
    def label_of(self) -> dict[str, int]:
        """The label of each name."""
        return {name: label for label, name in enumerate(self.names)}

    @cached_property
    def stuff(self) -> int:
        """How many of the names, at their end, are panoptic stuff."""
        return sum(self.traits.get(name, {}).get('stuff', 0) for name in self.names)

    def describe(self, metainfo: Settings) -> dict[str, Any]:
        """Return a dataset's metainfo as it is once its labels are these classes."""
        if names_in(metainfo) == self.names:
            return dict(metainfo)
        return self.kind.with_names(metainfo, self.names, self.traits)

    def renumbering(self, naming: LabelNames, renames: Renames) -> Renumbering:
        """Map a dataset's labels to these classes, and refuse an unmatched name.

        A coarse label is dropped here. ``cover`` gives it a number.
        """
        dataset_names, kind = naming.names or (), self.kind
        if dataset_names and kind_of(naming.metainfo) is not kind:
            raise ConfigError(
                f'it labels {kind_of(naming.metainfo).plural}, but the model predicts '
                f"{kind.plural}. Give it a task of its own, or say labels='own'."
            )
        renamed = single_renames(renames)
        targets = [renamed.get(n) if n in renames else n for n in dataset_names]
        # By place if possible, since ImageNet has two classes of one name.
        if tuple(targets) == self.names[: len(dataset_names)]:
            table = list(range(len(dataset_names)))
        else:
            table = self._match(naming, targets, renames)
        traits = kind.traits(naming.metainfo, renamed) if dataset_names else {}
        for name in filter(None, targets):
            if name in traits and name in self.traits:
                kind.check_same(name, traits[name], self.traits[name])
        return Renumbering(tuple(table), self.names, self.void, self.stuff)

    def _match(
        self, naming: LabelNames, targets: Sequence[str | None], renames: Renames
    ) -> list[int]:
        labels: dict[str | None, int] = {
            **dict.fromkeys(naming.placeholders, DROPPED),
            **self._by_alias(),
            None: DROPPED,
        }
        labels.update(self.label_of.items())
        dataset_names = naming.names or ()
        pairs = zip(dataset_names, targets)
        if missing := {old: new for old, new in pairs if new and new not in labels}:
            raise ConfigError(self._explain_missing(missing, naming, renames))
        counts = Counter(self.names)
        if twice := [name for name in targets if name and counts[name] > 1]:
            raise ConfigError(
                f'the model has several classes named {twice[0]!r}, so its labels '
                "cannot go by name. Give them distinct names in main's metainfo, or "
                "say labels='own' if it is numbered as the model is."
            )
        table = [labels[name] for name in targets]
        kept = [label for label in table if label != DROPPED]
        if self.kind.noun == 'keypoint' and len(set(kept)) < len(kept):
            name = self.names[Counter(kept).most_common(1)[0][0]]
            raise ConfigError(f'labels makes two keypoints {name!r}. Drop one of them.')
        return table

    def _by_alias(self) -> dict[str | None, int]:
        """Return the label of each name in main's files that its config retitles."""
        aliases, titles = self.main.aliases, self.main.names or ()
        if titles == self.names[: len(titles)]:  # by place, since two may be the same
            return {alias: label for label, alias in enumerate(aliases)}
        labels = self.label_of
        pairs = ((a, self.main_renames.get(b, b)) for a, b in zip(aliases, titles))
        return {a: labels[b] for a, b in pairs if isinstance(b, str) and b in labels}

    def _explain_missing(
        self, missing: Mapping[str, str], naming: LabelNames, renames: Renames
    ) -> str:
        near = {
            old: single_renames(self.main_renames).get(name) or self._nearest(name)
            for old, name in list(missing.items())[:_MOST_TO_PASTE]
        }
        guesses = [
            f'{missing[old]!r} is like {name!r}' for old, name in near.items() if name
        ]
        hint = f' ({"; ".join(guesses[:5])})' if guesses else ''
        rest = ', ...' if len(missing) > len(near) else ''
        line = spell_renames({**renames, **near})
        ways = [f'rename or drop them: labels={line[:-1]}{rest}{line[-1]}']
        if naming.is_from_files and len(missing) > 5 and self.kind.noun == 'class':
            ways.append('load fewer: metainfo=dict(classes=...) in a detection dataset')
        is_one_mask_class = naming.target == 'pixels' and len(missing) == 1
        if is_one_mask_class and not any(map(is_usual_background, missing)):
            ways.append(
                'if it means all that the other classes are not: background='
                f'{next(iter(missing))!r}'
            )
        ways += [
            "add them to the model: classes='union' in train_cfg, which takes those of "
            'the training sources, or classes=[...]',
            "use its numbers as they are: labels='own'",
        ]
        return (
            f'the model has no {self.kind.noun} '
            f'{quote_some(list(missing.values()))}{hint}. '
            f'It has {quote_some(self.names)}. '
            'You can\n' + '\n'.join(f'- {way}' for way in ways)
        )

    def _nearest(self, name: str) -> str | None:
        by_casefold = {known.casefold(): known for known in self.names}
        close = difflib.get_close_matches(name.casefold(), by_casefold, n=1, cutoff=0.8)
        return by_casefold[close[0]] if close else None


def check_renames(renames: Renames, namings: Sequence[LabelNames]) -> None:
    """Refuse ``labels`` for a name that none of an entry's datasets has."""
    known = [name for n in namings for name in (*(n.names or ()), *n.left_out)]
    with error_context('labels'):
        check_keys('class', renames, dict.fromkeys(known))
