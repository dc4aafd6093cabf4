"""How datasets nest, and where their files are. Each takes a config or an object."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from mmengine.fileio import join_path
from mmengine.logging import MessageHub
from mmengine.utils import is_abs

from ...compat.ancestry import is_a
from ...settings import plain, setting

#: Files that hold something about main's images, and are not under its ``data_root``.
OF_ONE_DATASET = ('bbox_file',)


def unsliced(dataset: Any) -> Any:
    """What is behind the stand-in that ``num_batch_per_epoch`` makes."""
    return dataset._dataset if is_a(dataset, 'mmengine._SlicedDataset') else dataset


def inside(dataset: object) -> list[Any]:
    """The datasets that a wrapper holds; none for any other."""
    if isinstance(several := setting(dataset, 'datasets'), (list, tuple)):
        return list(several)
    one = setting(dataset, 'dataset')
    return [one] if hasattr(one, '__getitem__') and not isinstance(one, str) else []


def leaves(dataset: object) -> list[Any]:
    """The datasets that hold the data, under any wrappers."""
    return [leaf for part in inside(dataset) for leaf in leaves(part)] or [dataset]


def with_leaves(dataset: Any, change: Callable[[Any], Any]) -> Any:
    """A config with ``change`` applied to its ``leaves``. An object counts as one."""
    if not isinstance(dataset, Mapping) or not inside(dataset):
        return change(dataset)
    return with_inside(dataset, [with_leaves(part, change) for part in inside(dataset)])


def with_inside(wrapper: Mapping[str, Any], parts: list[Any]) -> dict[str, Any]:
    """The config of a wrapper, holding ``parts``."""
    held = dict(datasets=parts) if 'datasets' in wrapper else dict(dataset=parts[0])
    return {**wrapper, **held}


def paths_of(leaf: object) -> dict[str, str]:
    """The ``ann_file``, each ``data_prefix`` and the ``data_root`` that it reads."""
    root, prefix = setting(leaf, 'data_root'), setting(leaf, 'data_prefix')
    prefixes = prefix if isinstance(prefix, Mapping) else dict(img_path=prefix)
    given = dict(ann_file=setting(leaf, 'ann_file'), **prefixes)
    paths = {key: os.fspath(path) for key, path in given.items() if _is_path(path)}
    if not _is_path(root):
        return paths
    if isinstance(leaf, Mapping):  # a built dataset has joined them already
        paths = {k: p if is_abs(p) else join_path(root, p) for k, p in paths.items()}
    return dict(paths, data_root=os.fspath(root))


def chosen_rows(dataset: object) -> list[object]:
    """The ``indices`` of each of its leaves that has any."""
    key = 'indices' if isinstance(dataset, Mapping) else '_indices'
    chosen = (plain(setting(leaf, key)) for leaf in leaves(dataset))
    return [rows for rows in chosen if rows is not None]


def _is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike)) and bool(value)


def announce_annotations(dataset: object) -> None:
    """mmpose's ``CocoMetric`` with no ``ann_file`` takes that of the latest dataset."""
    for leaf in leaves(dataset):
        if is_a(leaf, 'mmpose.BaseCocoStyleDataset'):
            key = f'{leaf.metainfo["dataset_name"]}_ann_file'
            MessageHub.get_current_instance().update_info(key, leaf.ann_file)
