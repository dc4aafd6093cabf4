"""Builds datasets, walks their wrappers, and finds their files.

Most functions take either a dataset's config or the built dataset.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.fileio import join_path
from mmengine.registry import DATASETS
from mmengine.utils import is_abs

from ...compat.ancestry import is_a
from ...compat.rows import stored_row
from ...utils.errors import ConfigError
from ...utils.settings import get_setting, to_builtin

#: The keys of files that describe the images of only one dataset.
OF_ONE_DATASET = ('bbox_file', 'proposal_file')
#: The keys of files that only list classes or words, and so may serve several datasets.
_VOCABULARIES = ('label_file', 'label_map_file', 'hierarchy_file', 'word2id_file')
#: The keys under which the toolboxes' rows and samples name their input.
INPUT_KEYS = ('img_path', 'filename', 'frame_dir')
#: The keys of ``paths_of`` whose paths lead to labels.
_ANNOTATIONS = ('ann_file', 'seg_map_path', 'sub_data_root')
_ROWS_COMPARED = 100


def build_dataset(dataset: object) -> Any:
    """Return the dataset of a config, loaded. An object is returned as it is."""
    if not isinstance(dataset, Mapping) or 'type' not in dataset:
        return dataset
    try:
        built = DATASETS.build(dataset)
        if hasattr(built, 'full_init'):
            built.full_init()
    except ValueError as error:
        if 'need at least one array' not in str(error):  # mmengine, on having no rows
            raise
        raise ConfigError(f'its dataset is empty. {why_empty(dataset)}') from error
    return built


def unsliced(dataset: Any) -> Any:
    """Return the dataset behind the stand-in that ``num_batch_per_epoch`` makes."""
    return dataset._dataset if is_a(dataset, 'mmengine._SlicedDataset') else dataset


def wrapped_datasets(dataset: object) -> list[Any]:
    """Return the datasets that a wrapper holds, or ``[]`` for any other dataset."""
    several = get_setting(dataset, 'datasets')
    if isinstance(several, (list, tuple)):
        return list(several)
    inner = get_setting(dataset, 'dataset')
    is_dataset = hasattr(inner, '__getitem__') and not isinstance(inner, str)
    return [inner] if is_dataset else []


def leaves(dataset: object) -> list[Any]:
    """Return the datasets that hold the data, under any wrappers."""
    parts = wrapped_datasets(dataset)
    if not parts:
        return [dataset]
    return [leaf for part in parts for leaf in leaves(part)]


def with_leaves(dataset: Any, change: Callable[[Any], Any]) -> Any:
    """Return a config with ``change`` applied to each leaf. An object is one leaf."""
    if not isinstance(dataset, Mapping) or not wrapped_datasets(dataset):
        return change(dataset)
    return with_wrapped_datasets(
        dataset, [with_leaves(part, change) for part in wrapped_datasets(dataset)]
    )


def with_wrapped_datasets(
    wrapper: Mapping[str, Any], parts: list[Any]
) -> dict[str, Any]:
    """Return the config of ``wrapper``, with ``parts`` as its datasets."""
    held = dict(datasets=parts) if 'datasets' in wrapper else dict(dataset=parts[0])
    return {**wrapper, **held}


def paths_of(leaf: object) -> dict[str, str]:
    """Return a dataset's ``ann_file``, each ``data_prefix`` and its ``data_root``."""
    root, prefix = get_setting(leaf, 'data_root'), get_setting(leaf, 'data_prefix')
    prefixes = prefix if isinstance(prefix, Mapping) else dict(img_path=prefix)
    settings = dict(ann_file=get_setting(leaf, 'ann_file'), **prefixes)
    paths = {key: os.fspath(path) for key, path in settings.items() if _is_path(path)}
    if not _is_path(root):
        return paths
    if isinstance(leaf, Mapping):  # a built dataset has joined them already
        paths = {k: p if is_abs(p) else join_path(root, p) for k, p in paths.items()}
    return dict(paths, data_root=os.fspath(root))


def further_files(leaf: object) -> dict[str, str]:
    """Return the files of a dataset's config, besides ``ann_file``, that describe it.

    One such is MPII's ``headbox_file``.
    """
    settings = leaf.items() if isinstance(leaf, Mapping) else ()
    return {k: os.fspath(v) for k, v in settings if is_further_file(k) and _is_path(v)}


def is_further_file(key: str) -> bool:
    """Return whether a setting of this name would be among ``further_files``."""
    is_file = key.endswith(('_file', '_set_path'))
    return is_file and key not in ('ann_file', *_VOCABULARIES)


def annotation_paths(leaf: object) -> dict[str, str]:
    """Return the real paths that a dataset's labels are read from, by role."""
    paths = {role: os.path.realpath(path) for role, path in paths_of(leaf).items()}
    return {role: paths[role] for role in _ANNOTATIONS if role in paths} or paths


def annotation_folders(leaf: object) -> set[str]:
    """Return what two datasets must share for their labels to mean the same.

    That is the folder and the suffix of the masks, or else the folders that are read.
    """
    paths = {role: os.path.realpath(path) for role, path in paths_of(leaf).items()}
    if 'seg_map_path' in paths:
        return {paths['seg_map_path'], str(get_setting(leaf, 'seg_map_suffix'))}
    if 'ann_file' in paths:
        paths['ann_file'] = os.path.dirname(paths['ann_file'])
        paths.pop('data_root', None)
    return set(paths.values())


def common_annotations(scored: object, trained: object) -> str | None:
    """Return a path from which two datasets read the labels of the same images."""
    for first, second in itertools.product(leaves(scored), leaves(trained)):
        paths = annotation_paths(first)
        if not (
            paths and paths == annotation_paths(second) and _has_rows(first, second)
        ):
            continue
        # A `split` or `indices` may still part them.
        some = np.linspace(0, len(first) - 1, _ROWS_COMPARED, dtype=int).tolist()
        files = {input_of(stored_row(first, row)) for row in some} - {None}
        rows = range(len(second) if files else 0)
        if any(input_of(stored_row(second, row)) in files for row in rows):
            return next(iter(paths.values()))
    return None


def _has_rows(*datasets: object) -> bool:
    return all(isinstance(one, BaseDataset) and len(one) for one in datasets)


def missing_path(dataset: object) -> str | None:
    """Return a local path that ``dataset`` reads and that does not exist, if any."""
    paths = (path for leaf in leaves(dataset) for path in paths_of(leaf).values())
    return next((p for p in paths if '://' not in p and not os.path.exists(p)), None)


def input_of(row: Mapping[str, Any]) -> str | None:
    """Return the image or the video that a row names, if any."""
    paths = (row[key] for key in INPUT_KEYS if key in row)
    return next((os.fspath(p) for p in paths if _is_path(p)), None)


def file_of_row(dataset: Any, row: object) -> str | None:
    """Return the image or the video of a row, if its dataset tells."""
    is_known = hasattr(dataset, 'get_data_info') and isinstance(row, Integral)
    info = dataset.get_data_info(row) if is_known else None
    return input_of(info) if isinstance(info, Mapping) else None


def why_empty(dataset: object) -> str:
    """Say what may have left a dataset without rows, and what to do about it."""
    for leaf in leaves(dataset):
        filters = get_setting(leaf, 'filter_cfg')
        if filters and filters.get('filter_empty_gt'):
            return (
                f'Its filter_cfg={dict(filters)} removes images with no object of its '
                'classes. To train on such images, give its dataset '
                'filter_cfg=dict(filter_empty_gt=False).'
            )
    return 'Check its paths and filters.'


def chosen_rows(dataset: object) -> list[object]:
    """Return the ``indices`` of each leaf of ``dataset`` that has any."""
    key = 'indices' if isinstance(dataset, Mapping) else '_indices'
    chosen = (to_builtin(get_setting(leaf, key)) for leaf in leaves(dataset))
    return [rows for rows in chosen if rows is not None]


def _is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike)) and bool(value)
