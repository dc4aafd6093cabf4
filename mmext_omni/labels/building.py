"""Builds a dataset whose labels are the model's.

Where possible, rows are renumbered as they are loaded, so that filters, wrappers,
samplers and the pipeline all see the model's labels. Any other dataset's samples are
renumbered after its pipeline.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from mmengine.dataset import BaseDataset
from mmengine.structures import BaseDataElement
from mmengine.utils import apply_to
from torch.utils.data import IterableDataset, Subset

from ..compat.rows import editing_rows, is_loaded, replace_metainfo
from ..toolboxes.common.datasets import why_empty
from ..toolboxes.common.keypoints import KEYPOINTS, names_in
from ..toolboxes.common.renumbering import DROPPED, Renumbering
from ..toolboxes.common.samples import SampleRenumbering
from ..utils.errors import ConfigError
from ..utils.seeding import preserve_generators
from ..utils.settings import to_builtin, type_name
from .masks import MaskRenumbering
from .matching import ClassMap, LeafMap
from .naming import RENUMBERED
from .opened import OpenedDataset
from .pipelines import check_fill_values, check_labels_come_from_rows


class BuiltDataset(NamedTuple):
    """A dataset, and what is left to do for its labels to be the model's."""

    dataset: Any
    #: Renumbers the dataset's samples or batches. ``None`` if they need nothing.
    for_model: Callable[[object], Any] | None = None
    class_map: ClassMap | None = None


def build(opened: OpenedDataset, class_map: ClassMap | None) -> BuiltDataset:
    """Load an opened dataset, and give it the labels of ``class_map``."""
    if class_map is not None and not class_map.entry.is_set:
        for leaf_map in class_map.labelled:
            leaf_map.leaf.format.check_can_train(
                leaf_map.leaf.dataset, leaf_map.renumbering
            )
    if (
        class_map is not None
        and opened.has_unwrapped_leaves
        and _has_labelled_rows(class_map)
    ):
        names = {leaf_map.naming.names for leaf_map in class_map.leaves}
        is_respelt = any(leaf_map.naming.is_respelt for leaf_map in class_map.leaves)
        is_alike = names == {class_map.classes.names} and not is_respelt
        parts = [
            _renumber_rows(leaf_map, class_map, is_alike)
            for leaf_map in class_map.leaves
        ]
        dataset = opened.wrap(parts)
        for leaf_map in class_map.labelled:
            if leaf_map.naming.target == 'pixels' and not class_map.entry.is_set:
                check_fill_values(dataset, leaf_map, class_map.classes)
        return BuiltDataset(dataset, None, class_map)

    dataset = opened.whole
    if opened.has_unwrapped_leaves:
        dataset = opened.wrap([_loaded(leaf.dataset) for leaf in opened.leaves])
    if class_map is None or not _needs_renumbering(class_map):
        return BuiltDataset(dataset, None, class_map)
    if class_map.classes.kind is KEYPOINTS:
        return BuiltDataset(_with_keypoints_moved(dataset, class_map), None, class_map)
    return _with_samples_renumbered(dataset, class_map)


def check_masks(class_map: ClassMap) -> None:
    """Read some masks of a dataset that this run will not build."""
    for leaf_map in class_map.labelled:
        dataset = leaf_map.leaf.dataset
        is_masks = leaf_map.naming.target == 'pixels'
        if is_masks and leaf_map.leaf.format.has_labelled_rows(dataset):
            _checked_masks(_loaded(dataset), leaf_map, class_map)


def _has_labelled_rows(class_map: ClassMap) -> bool:
    leaves = (leaf_map.leaf for leaf_map in class_map.labelled)
    return all(leaf.format.has_labelled_rows(leaf.dataset) for leaf in leaves)


def _needs_renumbering(class_map: ClassMap) -> bool:
    names = {leaf_map.naming.names for leaf_map in class_map.labelled}
    is_same = names <= {class_map.classes.names} and class_map.keeps_numbers
    return not is_same or class_map.converts_void


def _loaded(dataset: BaseDataset) -> BaseDataset:
    if not is_loaded(dataset):
        with editing_rows(dataset):
            _check_has_rows(dataset)
    return dataset


def _check_has_rows(dataset: BaseDataset) -> None:
    if not dataset.data_list:
        raise ConfigError(f'its dataset is empty. {why_empty(dataset)}')


def _renumber_rows(
    leaf_map: LeafMap, class_map: ClassMap, is_alike: bool
) -> BaseDataset:
    """Load a leaf's dataset, and give it the model's labels and metainfo.

    Args:
        leaf_map: The leaf and its new labels.
        class_map: The map of the whole source or set.
        is_alike: Whether all leaves have the model's names already.
    """
    dataset, format = leaf_map.leaf.dataset, leaf_map.leaf.format
    classes = class_map.classes
    count = len(leaf_map.naming.names or ())
    is_masks = leaf_map.naming.target == 'pixels'
    changes_rows = bool(count) and not (is_alike and leaf_map.renumbering.keeps_numbers)
    if leaf_map.leaf.is_given:
        if not changes_rows and not class_map.converts_void:
            return dataset
        dataset = copy.copy(dataset)
    if not is_loaded(dataset) or (changes_rows and not is_masks):
        with editing_rows(dataset):
            if count:
                format.check_rows(dataset, count)
            if changes_rows and not is_masks:
                format.renumber(dataset, leaf_map.renumbering, class_map.entry.is_set)
            _check_has_rows(dataset)
    moves_labels = changes_rows and not leaf_map.renumbering.keeps_numbers
    if moves_labels and leaf_map.naming.target not in ('pixels', 'keypoints'):
        check_labels_come_from_rows(dataset)
    if is_masks and count:
        dataset.prepare_data = _checked_masks(dataset, leaf_map, class_map)
    # If one leaf gets a new metainfo, all do: a ConcatDataset wants them equal.
    if not is_alike or names_in(dataset.metainfo) != classes.names:
        metainfo = classes.kind.with_names(
            dataset.metainfo, classes.names, classes.traits
        )
        replace_metainfo(dataset, metainfo)
    setattr(dataset, RENUMBERED, True)
    return dataset


def _checked_masks(
    dataset: Any, leaf_map: LeafMap, class_map: ClassMap
) -> MaskRenumbering:
    entry = class_map.entry
    masks = MaskRenumbering(
        dataset, leaf_map.renumbering, leaf_map.voids, not entry.is_set
    )
    masks.check_some_masks(
        entry.dropped_reduce_zero_label
        and not getattr(dataset, 'reduce_zero_label', False)
    )
    return masks


def _with_keypoints_moved(dataset: Any, class_map: ClassMap) -> Any:
    """Reorder the keypoints in the rows of a built dataset.

    After the pipeline's flips it would be too late.
    """
    classes = class_map.classes
    for leaf_map in class_map.labelled:
        leaf = leaf_map.leaf.dataset
        if not (
            leaf_map.naming.target and leaf_map.leaf.format.has_labelled_rows(leaf)
        ):
            raise ConfigError(
                f"its keypoints are not the model's, and those of a {type_name(leaf)} "
                "cannot be mapped. Give it the model's keypoints, or make a source of "
                'each COCO-style dataset that it holds.'
            )
        with editing_rows(leaf):
            # As for a set, so that all rows stay.
            leaf_map.leaf.format.renumber(leaf, leaf_map.renumbering, scored=True)
        replace_metainfo(leaf, classes.describe(leaf.metainfo))
    return dataset


def _with_samples_renumbered(dataset: Any, class_map: ClassMap) -> BuiltDataset:
    first, *others = class_map.labelled
    if any(other.renumbering != first.renumbering for other in others):
        raise ConfigError(
            f'the datasets inside its {type_name(dataset)} number their classes '
            'differently, and cannot be mapped one by one. Make each a source of its '
            'own.'
        )
    renumbering, entry = first.renumbering, class_map.entry
    # The samples of a set need no labels, if its metric has them.
    required = '' if renumbering.keeps_numbers or entry.is_set else 'gt_'
    for_model = SampleRenumbering(
        renumbering, required, first.voids, is_strict=not renumbering.keeps_numbers
    )
    if DROPPED in renumbering.table and 'gt_label' in fields_of(first_sample(dataset)):
        dataset = _without_dropped_rows(dataset, renumbering, entry.is_ready)
    sample = first_sample(dataset)
    if sample is not None:
        for_model(sample)  # so that it is refused now, and not by a worker
    return BuiltDataset(dataset, for_model, class_map)


def first_sample(dataset: Any) -> object:
    """Load row 0 without drawing random numbers; ``None`` if that is not possible."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, '__getitem__'):
        return None
    try:
        with preserve_generators():
            return dataset[0]
    except Exception:  # a bad row is the loader's to report
        return None


def fields_of(sample: object) -> set[str]:
    """Return the names of the fields in a sample's data samples."""
    fields: set[str] = set()
    apply_to(
        sample,
        lambda item: isinstance(item, BaseDataElement),
        lambda item: fields.update(item.all_keys()),
    )
    return fields


def _without_dropped_rows(
    dataset: Any, renumbering: Renumbering, is_ready: bool
) -> Subset:
    labels = getattr(dataset, 'labels', getattr(dataset, 'targets', None))
    if hasattr(dataset, 'get_gt_labels'):
        labels = dataset.get_gt_labels()
    if labels is None or is_ready:
        raise ConfigError(
            f'labels drops classes, but the rows of this {type_name(dataset)} that '
            'have them cannot be left out. Give it as a dataloader dict whose dataset '
            'has get_gt_labels(), or leave those rows out yourself.'
        )
    dropped = {old for old, new in enumerate(renumbering.table) if new == DROPPED}
    kept = []
    for row, label in enumerate(map(to_builtin, labels)):
        row_labels = label if isinstance(label, list) else [label]
        if not row_labels or set(row_labels) - dropped:
            kept.append(row)
    return Subset(dataset, kept)
