"""Decides whether a toolbox, without this package, scores a set as the run does."""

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
    """A set's labels must be mapped for a correct score. The message says why."""


def as_stock_dataset(
    entry: DatasetEntry, evaluator: object, classes: RunClasses
) -> Any:
    """Return a config under which the toolbox numbers a set's labels as the model does.

    Raises:
        NeedsMap: If there is no such config.
    """
    try:
        class_map = classes.check_set(entry, runs=True)
    except ConfigError as error:
        message = str(error).removeprefix(f'{entry.title}: ')
        raise NeedsMap(message.split('. ')[0]) from error
    if entry.title in classes.unread:
        has_choice = classes.training.classes is not None
        if not entry.keeps_numbers and (entry.labels is not None or has_choice):
            raise NeedsMap(
                f'its classes cannot be read ({classes.unread[entry.title]})'
            )
    if class_map is None:
        return entry.dataset
    if class_map.coarse:
        raise NeedsMap(
            "its background, or a coarse label, is several of the model's classes"
        )
    if class_map.converts_void and not _ignores_its_void(class_map, evaluator):
        raise NeedsMap(
            "the toolbox's metric would count the pixels that its masks mark as ignored"
        )
    leaves = iter(class_map.leaves)
    return with_leaves(
        entry.dataset, lambda cfg: _stock_leaf(cfg, next(leaves), class_map, evaluator)
    )


def _ignores_its_void(class_map: ClassMap, evaluator: object) -> bool:
    ignored = values_of('ignore_index', evaluator) or [DEFAULT_VOID]
    voids = {
        getattr(leaf_map.leaf.dataset, 'ignore_index', DEFAULT_VOID)
        for leaf_map in class_map.leaves
    }
    return voids - {DEFAULT_VOID} <= set(ignored) and class_map.classes.void in ignored


def _stock_leaf(
    cfg: Any, leaf_map: LeafMap, class_map: ClassMap, evaluator: object
) -> Any:
    names = class_map.classes.names
    leaf_names = leaf_map.naming.names or ()
    table = leaf_map.renumbering.table
    is_same = leaf_map.renumbering.keeps_numbers
    if leaf_map.naming.is_respelt:
        raise NeedsMap('its files have white space around a name')
    is_classwise = any(values_of('classwise', evaluator))
    ann_files = values_of('ann_file', evaluator)
    leaf = leaf_map.leaf
    if is_classwise and ann_files and leaf.format.has_unsorted_ids(leaf.dataset):
        raise NeedsMap(
            'its ids are not sorted, so mmdet would misname its class scores'
        )
    # Such datasets match the names in their files, and number in the config's order.
    takes_any_order = (
        leaf_map.naming.is_from_files
        and not leaf.format.has_own_order
        and leaf_map.naming.target == 'boxes'
    )
    if takes_any_order and not ann_files:
        maps_by_name = all(
            name not in names if label == DROPPED else names[label] == name
            for name, label in zip(leaf_names, table)
        )
        if maps_by_name:
            return _with_classes(cfg, names, class_map)
    listed = leaf_map.naming.listed
    is_described = class_map.classes.kind is CLASSES or leaf_names == (
        listed or class_map.classes.main.listed
    )
    if not leaf_names or (is_same and len(leaf_names) == len(names) and is_described):
        return (
            _with_classes(cfg, leaf_names, class_map)
            if leaf_map.naming.is_from_files
            else cfg
        )
    metrics = evaluator if isinstance(evaluator, (list, tuple)) else [evaluator]
    only_counts_hits = all(type_name(metric) == 'Accuracy' for metric in metrics)
    if is_same and only_counts_hits and class_map.entry.compete != 'own':
        return (
            _with_classes(cfg, leaf_names, class_map)
            if leaf_map.naming.is_from_files
            else cfg
        )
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
