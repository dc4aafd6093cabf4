"""Gives a set's metrics the model's predictions, in the classes that the set labels.

A class of the model that the set does not label is unknown there. So its boxes and its
keypoints are not scored, a pixel of it is a miss, and a classifier's score competes.
A prediction of any class of a coarse label, such as a background, counts as that label.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Optional

from ..toolboxes.common.keypoints import KEYPOINTS, KeypointSelection
from ..toolboxes.common.metainfo import metainfo_of
from ..toolboxes.common.metrics import ScoredClasses, rules_of
from ..toolboxes.common.renumbering import DEFAULT_VOID, DROPPED, Renumbering
from ..toolboxes.common.samples import SampleRenumbering
from ..utils.errors import ConfigError, is_number
from ..utils.patching import overriding
from .building import BuiltDataset
from .matching import ClassMap

#: The model's label behind each label that a metric sees; ``None`` for an unused one.
Slots = list[Optional[int]]


class Scoring:
    """How one set is scored.

    Args:
        built: The set's dataset.
        class_map: The map from the set's labels to the model's.
        metrics: The metrics of the set's evaluator. With none, the dataset scores
            itself.
        has_own_evaluator: Whether the metrics' settings are in this set's numbers, and
            were not copied from the main set's.

    Attributes:
        metainfo: The ``dataset_meta`` for the metrics.
        for_metric: Turns the model's outputs into the set's classes, if they differ.
    """

    def __init__(
        self,
        built: BuiltDataset,
        class_map: ClassMap,
        metrics: Sequence[Any],
        has_own_evaluator: bool,
    ) -> None:
        self._map, self._first_leaf = class_map, class_map.labelled[0]
        self._metrics = [(metric, rules_of(metric)) for metric in metrics]
        targets = [
            self._first_leaf.naming.target,
            *(r.target for _, r in self._metrics),
        ]
        self._target = next(filter(None, targets), None)
        if class_map.entry.compete and self._target not in ('images', None):
            raise ConfigError(
                'compete is for classification sets, and this one labels '
                f'{self._target}. Remove it.'
            )
        needs = (rules.needs_own_classes(metric) for metric, rules in self._metrics)
        self._in_own_classes = not metrics or any(needs)

        self._counts_as = self._fold_coarse_labels()
        slots = self._choose_slots()
        label_of = class_map.label_of
        slot_of = {label: slot for slot, label in enumerate(slots) if label is not None}
        self._classes = ScoredClasses(
            names=self._slot_names(slots),
            label_of={name: slot_of[n] for name, n in label_of.items() if n != DROPPED},
            own=tuple(label_of),
            void=self._void(slot_of, len(slots), has_own_evaluator),
        )
        if not metrics:
            self._check_can_score_itself(built)
        self.metainfo = self._describe(built.dataset, slots)
        self.for_metric = self._output_mapping(slots, slot_of)
        self._overrides: list[tuple[Any, dict[str, Any]]] = []

    def fit_metrics(self) -> None:
        """Work out what each metric needs, once it has been given ``metainfo``."""
        self._overrides = [
            (m, rules.overrides(m, self._classes)) for m, rules in self._metrics
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Fit the metrics to the set within the context. Other sets may share them."""
        with ExitStack() as stack:
            for metric, overrides in self._overrides:
                stack.enter_context(overriding(metric, **overrides))
            yield

    @property
    def _is_multi_label(self) -> bool:
        leaf = self._first_leaf.leaf
        by_metrics = [rules.is_multi_label for _, rules in self._metrics]
        metrics_are_multi_label = bool(by_metrics) and all(by_metrics)
        return leaf.format.is_multi_label(leaf.dataset) or metrics_are_multi_label

    @property
    def _all_compete(self) -> bool:
        may_classify = self._target in ('images', None) and not self._is_multi_label
        return may_classify and self._map.entry.compete != 'own'

    def _fold_coarse_labels(self) -> dict[int, int]:
        """Return the set's label for each further class of its coarse labels."""
        counts_as: dict[int, int] = {}
        labelled = set(self._map.label_of.values())
        for label, members in self._map.coarse.items():
            for member in members - {label}:
                if member in labelled or counts_as.setdefault(member, label) != label:
                    raise ConfigError(
                        f'{self._map.classes.names[member]!r} belongs to two of its '
                        'labels, so a prediction of it cannot be scored. In labels, '
                        'give it to only one.'
                    )
                counts_as[member] = label
        return counts_as

    def _choose_slots(self) -> Slots:
        if self._target == 'images' and self._all_compete and not self._in_own_classes:
            count = len(self._map.classes.names)
            return [label for label in range(count) if label not in self._counts_as]
        labels = list(dict.fromkeys(self._map.label_of.values()))
        # Saved masks keep the set's numbers, unless an unused one would score as zero.
        counts_unused = any(
            getattr(m, 'nan_to_num', None) is not None for m, _ in self._metrics
        )
        if self._in_own_classes or (self._target == 'pixels' and not counts_unused):
            table = self._first_leaf.renumbering.table
            places: dict[int, int] = {}
            for place, label in enumerate(table):
                places.setdefault(label, place)
            slots = [
                n if n != DROPPED and places[n] == i else None
                for i, n in enumerate(table)
            ]
            return slots + [n for n in labels if n not in places and n != DROPPED]
        return self._in_metrics_order([label for label in labels if label != DROPPED])

    def _in_metrics_order(self, labels: list[int]) -> Slots:
        label_of = self._map.label_of
        things = len(self._first_leaf.renumbering.things)
        orders = (rules.order(metric) for metric, rules in self._metrics)
        places: dict[int | None, int] = {}
        for name in next(filter(None, orders), ()):
            places.setdefault(label_of.get(name), len(places))
        return list(
            sorted(labels, key=lambda n: (n >= things, places.get(n, len(places))))
        )

    def _slot_names(self, slots: Slots) -> tuple[str, ...]:
        """Name each slot as the model does, unless a metric looks the names up."""
        set_names, names = self._first_leaf.naming.names or (), self._map.classes.names
        if self._in_own_classes and len(slots) == len(set_names):
            return set_names
        coarse_names = self._map.coarse_names
        return tuple(
            set_names[n] if label is None else coarse_names.get(label, names[label])
            for n, label in enumerate(slots)
        )

    def _void(
        self, slot_of: dict[int, int], count: int, has_own_evaluator: bool
    ) -> int:
        """Return the label that the metrics ignore, which may be that of a class."""
        classes = self._map.classes
        for metric, _ in self._metrics:
            ignored: Any = getattr(metric, 'ignore_index', None)
            if not is_number(ignored):
                continue
            table = self._first_leaf.renumbering.table
            if not has_own_evaluator:
                table = classes.renumbering(classes.main, classes.main_renames).table
            if ignored in range(len(table)) and table[ignored] in slot_of:
                return slot_of[table[ignored]]
        return max(DEFAULT_VOID, count)

    def _check_can_score_itself(self, built: BuiltDataset) -> None:
        is_merged = len(self._classes.labelled) < len(self._classes.label_of)
        has_new_rows = built.for_model is None and not self._map.keeps_numbers
        if is_merged or has_new_rows:
            raise ConfigError(
                "its dataset's own evaluate() cannot score it once its labels are "
                'mapped like this. Give it an evaluator.'
            )

    def _describe(self, dataset: object, slots: Slots) -> dict[str, Any]:
        """Return the set's metainfo, for the names that are scored."""
        naming = self._first_leaf.naming
        classes = self._map.classes
        names = self._classes.names
        metainfo = {**metainfo_of(dataset), **naming.metainfo}
        renames = {name: names[slot] for name, slot in self._classes.label_of.items()}
        set_traits = classes.kind.traits(naming.metainfo, renames)
        if names == naming.names and set_traits.keys() >= set(names):
            return metainfo
        # A keypoint is scored with the set's own sigma.
        model_traits = {
            name: classes.traits.get(classes.names[n], {})
            for name, n in zip(names, slots)
            if n is not None
        }
        return classes.kind.with_names(metainfo, names, {**model_traits, **set_traits})

    def _output_mapping(
        self, slots: Slots, slot_of: dict[int, int]
    ) -> Callable[[Any], Any] | None:
        count = len(self._map.classes.names)
        to_model = self._first_leaf.renumbering
        void = None if to_model.void is None else self._classes.void
        has_masks = self._target == 'pixels'
        if slots == list(range(count)) and (void == to_model.void or not has_masks):
            return None
        if self._map.classes.kind is KEYPOINTS:
            return KeypointSelection(list(slot_of), count)
        scored_as = (self._counts_as.get(label, label) for label in range(count))
        table = tuple(slot_of.get(label, DROPPED) for label in scored_as)
        # If the set only lacks the last classes, unknown kinds of output are right as
        # they are.
        is_strict = bool(self._counts_as) or not (
            self._map.keeps_numbers and self._all_compete
        )
        return SampleRenumbering(
            Renumbering(table, self._classes.names, void),
            required='pred_' if is_strict else '',
            is_strict=is_strict,
            keeps_rivals=self._all_compete,
            adds_odds=bool(self._counts_as) and self._is_multi_label,
        )
