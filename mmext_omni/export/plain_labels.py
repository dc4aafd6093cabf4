"""Whether a toolbox, without this package, would score a set as the run does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..labels.entry import DatasetEntry
from ..labels.matching import ClassMap, LeafMap
from ..labels.run import RunClasses
from ..toolboxes.common.datasets import with_leaves
from ..toolboxes.common.metainfo import CLASSES
from ..toolboxes.common.renumbering import DEFAULT_VOID, DROPPED
from ..utils.errors import ConfigError
from ..utils.settings import type_name, values_of


class NeedsMap(Exception):
    """A set cannot be scored rightly unless its labels are mapped. It says why."""


def as_stock_dataset(
    entry: DatasetEntry, evaluator: object, classes: RunClasses
) -> Any:
    """Return a config under which the toolbox numbers a set's labels as the model does.

    Raises:
        NeedsMap: If there is none.
    """
    try:
        class_map = classes.check_set(entry, runs=True)
    except ConfigError as error:
        raise NeedsMap(
            str(error).removeprefix(f'{entry.title}: ').split('. ')[0]
        ) from error
    if entry.title in classes.unread:
        has_choice = classes.training.classes is not None
        if not entry.keeps_numbers and (entry.labels is not None or has_choice):
            raise NeedsMap(
                f'its classes cannot be read ({classes.unread[entry.title]})'
            )
    if class_map is None:
        return entry.dataset
    if class_map.converts_void and not _ignores_its_void(class_map, evaluator):
        raise NeedsMap('its metric would not ignore the void of its masks')
    leaves = iter(class_map.leaves)
    return with_leaves(
        entry.dataset, lambda cfg: _stock_leaf(cfg, next(leaves), class_map, evaluator)
    )


def _ignores_its_void(class_map: ClassMap, evaluator: object) -> bool:
    ignored = values_of('ignore_index', evaluator) or [DEFAULT_VOID]
    own = {
        getattr(one.leaf.dataset, 'ignore_index', DEFAULT_VOID)
        for one in class_map.leaves
    }
    return own - {DEFAULT_VOID} <= set(ignored) and class_map.classes.void in ignored


def _stock_leaf(cfg: Any, one: LeafMap, class_map: ClassMap, evaluator: object) -> Any:
    names, own, table = (
        class_map.classes.names,
        one.naming.names or (),
        one.renumbering.table,
    )
    is_same = one.renumbering.keeps_numbers
    if one.naming.is_respelt:
        raise NeedsMap('its files have white space around a name')
    by_class = any(values_of('classwise', evaluator)) and values_of(
        'ann_file', evaluator
    )
    if by_class and one.leaf.format.has_unsorted_ids(one.leaf.dataset):
        raise NeedsMap(
            'its ids are not sorted, so mmdet would misname its class scores'
        )
    # These go by the names in the files, in the order of the config.
    takes_any_order = (
        one.naming.is_from_files
        and not one.leaf.format.has_own_order
        and one.naming.target == 'boxes'
    )
    if takes_any_order and not values_of('ann_file', evaluator):
        pairs = zip(own, table)
        if all(
            n not in names if new == DROPPED else names[new] == n for n, new in pairs
        ):
            return _with_classes(cfg, names, class_map)
    is_described = class_map.classes.kind is CLASSES or own == (
        one.naming.listed or class_map.classes.main.listed
    )
    if not own or (is_same and len(own) == len(names) and is_described):
        return _with_classes(cfg, own, class_map) if one.naming.is_from_files else cfg
    metrics = evaluator if isinstance(evaluator, (list, tuple)) else [evaluator]
    only_counts_hits = all(type_name(metric) == 'Accuracy' for metric in metrics)
    if is_same and only_counts_hits and class_map.entry.compete != 'own':
        return _with_classes(cfg, own, class_map) if one.naming.is_from_files else cfg
    raise NeedsMap(
        f"its {class_map.classes.kind.plural} are not the model's, or not in their "
        'order, and the toolbox cannot map them'
    )


def _with_classes(cfg: Any, names: tuple[str, ...], class_map: ClassMap) -> Any:
    if not isinstance(cfg, Mapping) or class_map.classes.kind is not CLASSES:
        return cfg
    metainfo = CLASSES.with_names(
        cfg.get('metainfo') or {}, names, class_map.classes.traits
    )
    return {**{k: v for k, v in cfg.items() if k != 'classes'}, 'metainfo': metainfo}
