"""The dataset of an entry with ``labels``: which classes and rows it loads."""

from __future__ import annotations

from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.registry import DefaultScope

from ..compat.config import dataset_class
from ..errors import ConfigError, log
from ..settings import Settings, plain, setting
from ..toolboxes.common import classes as known
from ..toolboxes.common.datasets import leaves, with_leaves
from .labels import read_renames
from .like import LIKE, WHERE, written_keys
from .parts import build_dataset


def build_labelled_dataset(entry: Settings) -> Any:
    """The dataset of a dataloader dict, without the rows that its ``labels`` drop."""
    dataset, renames = entry['dataset'], read_renames(entry.get('labels'))
    if renames is None:
        return build_dataset(dataset)
    wrote = entry[LIKE]['wrote'] if LIKE in entry else written_keys(entry)
    dropped = {old for old, new in renames.items() if new is None}

    def prepare(leaf: Any) -> Any:
        kind = dataset_class(leaf)
        if kind and 'classes' not in wrote:  # then its files know better than main
            leaf = known.with_classes_of_files(leaf, kind)
        if dropped and hasattr(kind or leaf, 'get_gt_labels'):
            return _without_rows_of(dropped, build_dataset(leaf))
        return leaf

    with DefaultScope.overwrite_default_scope(setting(dataset, '_scope_')):
        return build_dataset(with_leaves(dataset, prepare))


def _without_rows_of(dropped: set[str], dataset: Any) -> Any:
    if not isinstance(dataset, BaseDataset):
        raise ConfigError(
            f'labels cannot drop rows of a {type(dataset).__name__}, which is not a '
            'BaseDataset. Give it as a config, or leave those rows out yourself.'
        )
    names = known.class_names(dataset) or ()
    gone = {label for label, name in enumerate(names) if name in dropped}

    def stays(row: int) -> bool:
        label = plain(dataset.get_data_info(row).get('gt_label', []))
        labels = set(label) if isinstance(label, (list, tuple)) else {label}
        return not labels or not labels <= gone

    return dataset.get_subset(list(filter(stays, range(len(dataset)))))


def check_copied_classes(subject: str, entry: Settings, dataset: object) -> None:
    """A copy keeps main's type and names, which may not be how its own files count."""
    wrote = set(entry[LIKE]['wrote']) if LIKE in entry else set()
    leaf = leaves(dataset)[0]
    if not wrote & WHERE or 'type' in wrote or known.files_name_classes(leaf):
        return
    kind = type(leaf).__name__
    if 'classes' in wrote and known.renumbers_masks(leaf):
        raise ConfigError(
            f'the copied {kind} takes classes for a choice among its own. If the masks '
            "number them 0, 1, ..., give its dataset type='BaseSegDataset' and its "
            f"suffixes; if they have {kind}'s numbers, type={kind!r}."
        )
    if 'classes' not in wrote and entry.get('labels') == 'by_name':
        log(
            f"In {subject}, labels='by_name' goes by names that were copied, since its "
            'files hold only numbers. If it numbers its classes in its own way, give '
            'its dataset metainfo=dict(classes=...). If not, remove labels.'
        )
