"""Builds a dataset whose labels are the model's.

Where it can, it renumbers the rows as they are loaded, so that filters, wrappers,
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
    #: Is applied to its samples or batches. ``None`` if they need nothing.
    for_model: Callable[[object], Any] | None = None
    class_map: ClassMap | None = None


def build(opened: OpenedDataset, class_map: ClassMap | None) -> BuiltDataset:
    """Load an opened dataset, and give it the labels of ``class_map``."""
    if class_map is not None and not class_map.entry.is_set:
        for one in class_map.labelled:
            one.leaf.format.check_can_train(one.leaf.dataset, one.renumbering)
    if class_map is not None and opened.is_apart and _has_labelled_rows(class_map):
        names = {one.naming.names for one in class_map.leaves}
        is_respelt = any(one.naming.is_respelt for one in class_map.leaves)
        is_alike = names == {class_map.classes.names} and not is_respelt
        parts = [_renumber_rows(one, class_map, is_alike) for one in class_map.leaves]
        dataset = opened.wrap(parts)
        for one in class_map.labelled:
            if one.naming.target == 'pixels' and not class_map.entry.is_set:
                check_fill_values(dataset, one, class_map.classes)
        return BuiltDataset(dataset, None, class_map)

    dataset = opened.whole
    if opened.is_apart:
        dataset = opened.wrap([_loaded(leaf.dataset) for leaf in opened.leaves])
    if class_map is None or not _needs_renumbering(class_map):
        return BuiltDataset(dataset, None, class_map)
    if class_map.classes.kind is KEYPOINTS:
        return BuiltDataset(_with_keypoints_moved(dataset, class_map), None, class_map)
    return _with_samples_renumbered(dataset, class_map)


def check_masks(class_map: ClassMap) -> None:
    """Read some masks of a dataset that this run will not build."""
    for one in class_map.labelled:
        if one.naming.target == 'pixels' and one.leaf.format.has_labelled_rows(
            one.leaf.dataset
        ):
            _checked_masks(_loaded(one.leaf.dataset), one, class_map)


def _has_labelled_rows(class_map: ClassMap) -> bool:
    leaves = (one.leaf for one in class_map.labelled)
    return all(leaf.format.has_labelled_rows(leaf.dataset) for leaf in leaves)


def _needs_renumbering(class_map: ClassMap) -> bool:
    names = {one.naming.names for one in class_map.labelled}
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


def _renumber_rows(one: LeafMap, class_map: ClassMap, is_alike: bool) -> BaseDataset:
    """Return a leaf, loaded, with the model's labels and metainfo.

    Args:
        one: The leaf and its new labels.
        class_map: Its entry's.
        is_alike: Whether all leaves have the model's names already.
    """
    dataset, classes, format = one.leaf.dataset, class_map.classes, one.leaf.format
    count, is_masks = len(one.naming.names or ()), one.naming.target == 'pixels'
    changes_rows = bool(count) and not (is_alike and one.renumbering.keeps_numbers)
    if one.leaf.is_given:
        if not changes_rows and not class_map.converts_void:
            return dataset
        dataset = copy.copy(dataset)
    if not is_loaded(dataset) or (changes_rows and not is_masks):
        with editing_rows(dataset):
            if count:
                format.check_rows(dataset, count)
            if changes_rows and not is_masks:
                format.renumber(dataset, one.renumbering, class_map.entry.is_set)
            _check_has_rows(dataset)
    moves_labels = changes_rows and not one.renumbering.keeps_numbers
    if moves_labels and one.naming.target not in ('pixels', 'keypoints'):
        check_labels_come_from_rows(dataset)
    if is_masks and count:
        dataset.prepare_data = _checked_masks(dataset, one, class_map)
    # If one leaf gets a new metainfo, all do: a ConcatDataset wants them equal.
    if not is_alike or names_in(dataset.metainfo) != classes.names:
        names, traits = classes.names, classes.traits
        replace_metainfo(
            dataset, classes.kind.with_names(dataset.metainfo, names, traits)
        )
    setattr(dataset, RENUMBERED, True)
    return dataset


def _checked_masks(dataset: Any, one: LeafMap, class_map: ClassMap) -> MaskRenumbering:
    entry = class_map.entry
    masks = MaskRenumbering(dataset, one.renumbering, one.voids, not entry.is_set)
    masks.check_some_masks(
        entry.zero_is_unclear and not getattr(dataset, 'reduce_zero_label', False)
    )
    return masks


def _with_keypoints_moved(dataset: Any, class_map: ClassMap) -> Any:
    """Change the rows of a built dataset. After its flips it would be too late."""
    classes = class_map.classes
    for one in class_map.labelled:
        leaf = one.leaf.dataset
        if not (one.naming.target and one.leaf.format.has_labelled_rows(leaf)):
            raise ConfigError(
                f"its keypoints are not the model's, and those of a {type_name(leaf)} "
                "cannot be mapped. Give it the model's keypoints, or make a source of "
                'each COCO-style dataset that it holds.'
            )
        with editing_rows(leaf):
            # As for a set, so that all rows stay.
            one.leaf.format.renumber(leaf, one.renumbering, scored=True)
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
    if DROPPED in renumbering.table and _has_image_label(_first_sample(dataset)):
        dataset = _without_dropped_rows(dataset, renumbering, entry.is_ready)
    if (sample := _first_sample(dataset)) is not None:
        for_model(sample)  # so that it is refused now, and not by a worker
    return BuiltDataset(dataset, for_model, class_map)


def _first_sample(dataset: Any) -> object:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, '__getitem__'):
        return None
    try:
        with preserve_generators():
            return dataset[0]
    except Exception:  # a bad row is the loader's to report
        return None


def _has_image_label(sample: object) -> bool:
    found: list[bool] = []
    apply_to(
        sample,
        lambda item: isinstance(item, BaseDataElement),
        lambda item: found.append('gt_label' in item),
    )
    return any(found)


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
    gone = {old for old, new in enumerate(renumbering.table) if new == DROPPED}
    lists = (one if isinstance(one, list) else [one] for one in map(to_builtin, labels))
    return Subset(
        dataset, [n for n, one in enumerate(lists) if not one or {*one} - gone]
    )
