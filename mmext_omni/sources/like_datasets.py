"""Decides what ``like`` must not copy, if a copy reads other files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from mmengine.utils import is_abs

from ..toolboxes.common.datasets import (
    OF_ONE_DATASET,
    annotation_folders,
    annotation_paths,
    further_files,
    leaves,
    with_leaves,
)
from ..utils.errors import ConfigError
from ..utils.settings import Settings, get_setting, keys_in, values_of

#: The keys of an entry that describe its files.
FILE_SPECIFIC_KEYS = ('labels', 'background', 'absent', 'compete')
#: The keys that point a dataset at other files.
_PATH_KEYS = {'data_root', 'ann_file', 'data_prefix'}
#: The keys of a ``metainfo`` that have a value for each class.
_PER_CLASS = ('classes', 'palette', 'thing_classes', 'stuff_classes')
#: The keys that say which values of a dataset's masks are void.
_MASK_KEYS = ('reduce_zero_label', 'ignore_index')


class CopiedDataset:
    """Compares a dataset's config with the config that it was copied from.

    Args:
        original: The dataset that ``like`` names.
        changes: What the copy writes over it; ``None`` if nothing.
        result: The two merged.
    """

    def __init__(self, original: object, changes: object, result: object) -> None:
        self._original = original
        self._wrote = _dataset_keys(changes)
        self._is_written_out = changes is not None and (
            not isinstance(changes, Mapping)
            or bool({'_delete_', 'datasets'} & self._wrote)
        )
        before, after = leaves(original), leaves(result)
        self.has_other_files = self._is_written_out or _files(before) != _files(after)
        self._has_other_folder = self.has_other_files and (
            list(map(annotation_folders, before))
            != list(map(annotation_folders, after))
        )
        self._names_classes = bool(
            {'classes', 'from_file', 'keypoint_info'} & self._wrote
        )

    def worth_copying(self, labels: object) -> object:
        """Return the original, without the settings that hold only for its files."""
        if self._is_written_out or not isinstance(self._original, Mapping):
            return self._original
        return with_leaves(
            self._original, lambda leaf: self._leaf_to_copy(leaf, labels)
        )

    def _leaf_to_copy(self, leaf: Any, labels: object) -> Any:
        if not isinstance(leaf, Mapping):
            return leaf
        leaf = dict(leaf)
        if 'classes' in self._wrote and isinstance(leaf.get('metainfo'), Mapping):
            # mmpretrain lets a copied `metainfo` win over `classes`.
            stale = _PER_CLASS if self.has_other_files else ['classes']
            leaf['metainfo'] = {
                k: v for k, v in leaf['metainfo'].items() if k not in stale
            }
        lists_rows = not isinstance(leaf.get('indices'), (int, type(None)))
        if self.has_other_files and lists_rows:
            del leaf['indices']
        if self._has_own_masks(labels):
            leaf = {key: value for key, value in leaf.items() if key not in _MASK_KEYS}
            if isinstance(leaf.get('pipeline'), (list, tuple)):
                leaf['pipeline'] = list(map(_without_zero_label, leaf['pipeline']))
        return leaf

    def _has_own_masks(self, labels: object) -> bool:
        """Return whether the copy has other masks, which it describes itself."""
        has_own_type = 'type' in self._wrote and labels != 'own'
        describes_masks = (
            self._names_classes or has_own_type or 'reduce_zero_label' in self._wrote
        )
        return self._has_other_folder and describes_masks

    def facts(
        self, earlier: Settings, wrote_classes: bool, labels: object
    ) -> dict[str, Any]:
        """Return the fields of a ``DatasetEntry`` that depend on the copying.

        Args:
            earlier: The same facts of the original.
            wrote_classes: Whether the copy, or an entry between it and main, has
                ``classes``.
            labels: The ``labels`` of the copy itself.
        """
        if self._is_written_out:
            return dict(chose_classes='classes' in self._wrote)
        copied = earlier.get('copied_names')
        if self.has_other_files:
            copied = 'folder' if self._has_other_folder else copied or 'files'
        reduces = any(values_of('reduce_zero_label', self._original))
        is_unclear = earlier.get('dropped_reduce_zero_label') or (
            reduces and self._has_own_masks(labels)
        )
        keeps_choice = earlier.get('chose_classes') and not self.has_other_files
        has_copied_type = earlier.get('copied_type') or self.has_other_files
        return dict(
            chose_classes=wrote_classes or bool(keeps_choice),
            copied_names=None if self._names_classes else copied,
            copied_type=bool(has_copied_type) and 'type' not in self._wrote,
            dropped_reduce_zero_label=bool(is_unclear)
            and 'reduce_zero_label' not in self._wrote,
        )


def _files(datasets: list[Any]) -> list[object]:
    return [
        (annotation_paths(dataset), get_setting(dataset, 'seg_map_suffix'))
        for dataset in datasets
    ]


def _dataset_keys(dataset: object) -> set[str]:
    """Return the keys of a dataset's config at any depth, except in its pipelines."""
    if not isinstance(dataset, Mapping):
        return set()
    nested = [
        _dataset_keys(dataset.get('dataset')),
        keys_in(dataset.get('metainfo')) - {'_delete_'},
    ]
    return {*dataset, *(key for keys in nested for key in keys)}


def _without_zero_label(step: Any) -> Any:
    if not isinstance(step, Mapping):
        return step
    return {key: value for key, value in step.items() if key != 'reduce_zero_label'}


def check_files_follow(changes: Settings, base: Settings) -> None:
    """Refuse a copy of other data that would still read a file of ``base``."""
    root = base.get('data_root')
    has_other_root = changes.get('data_root', root) != root
    for key, path in further_files(base).items():
        # A path that is written out from the current folder does not follow the root.
        is_whole = os.path.exists(path) or (root and path.startswith(str(root)))
        moves = has_other_root and not is_whole and key not in OF_ONE_DATASET
        if key not in changes and _PATH_KEYS & set(changes) and not moves:
            raise ConfigError(
                f'like would keep {key}={base[key]!r}, which belongs to other images. '
                f'Give its dataset a {key} of its own, or {key}=None.'
            )
    if not has_other_root:
        return
    for key, kept in _paths_to_keep(changes, base).items():
        if isinstance(kept, str) and kept and is_abs(kept):
            raise ConfigError(
                f'like would keep {key}={kept!r}, an absolute path, which '
                f'data_root={changes["data_root"]!r} does not move. Give its dataset a '
                f'{key} of its own.'
            )


def _paths_to_keep(changes: Settings, base: Settings) -> dict[str, object]:
    paths = {
        k: v
        for k, v in base.items()
        if k.endswith(('_file', '_prefix')) and k not in changes
    }
    prefixes, new_prefixes = base.get('data_prefix'), changes.get('data_prefix', {})
    if (
        isinstance(prefixes, Mapping)
        and isinstance(new_prefixes, Mapping)
        and not new_prefixes.get('_delete_')
    ):
        for key, prefix in prefixes.items():
            if key not in new_prefixes:
                paths[f'data_prefix.{key}'] = prefix
    return paths
