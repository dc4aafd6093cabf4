"""The classes that a checkpoint's weights were trained in."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

from ..compat.config import dataset_class, read_dump
from ..toolboxes.common.datasets import annotation_paths, leaves
from ..toolboxes.common.formats import format_of
from ..toolboxes.common.keypoints import kind_of, names_in
from ..toolboxes.common.metainfo import CLASSES, clean_name
from ..utils.errors import CheckpointError, quote_some
from ..utils.settings import Settings, get_setting
from .naming import LabelNames

#: Under this key a checkpoint's ``meta`` has the metainfo of each task.
BY_TASK = 'dataset_meta_by_task'
#: If this key of ``meta`` is set, a metainfo's names are in the order of the outputs.
IN_TRUE_ORDER = 'omni_classes_in_order'


def has_names(meta: Settings) -> bool:
    """Return whether a checkpoint's ``meta`` names the outputs of any task."""
    all_tasks = [_of_main_task(meta), *(meta.get(BY_TASK) or {}).values()]
    return any(isinstance(task, Mapping) and names_in(task) for task in all_tasks)


def _of_main_task(meta: Settings) -> object:
    if meta.get('dataset_meta'):
        return meta['dataset_meta']
    return dict(classes=meta['CLASSES']) if meta.get('CLASSES') else None  # mmcv 1


def stored_metainfo(
    meta: Settings, task: str | None, main: LabelNames | None, resumes: bool = False
) -> Settings | None:
    """Return the metainfo that names a checkpoint's outputs, if it has one.

    The stock loops, and this package up to 0.2, store the names in the config's order,
    while a COCO file or a folder numbers them in its own. That is put right here.

    Args:
        meta: The checkpoint's ``meta``.
        task: ``None`` for the checkpoint's main task, or its only task.
        main: The label names of the dataset that it may have been trained on.
        resumes: Whether the run is being resumed, and so has the same files.
    """
    by_task = meta.get(BY_TASK) or {}
    metainfo = _of_main_task(meta) if task is None else by_task.get(task)
    names = names_in(metainfo) if isinstance(metainfo, Mapping) else None
    if not isinstance(metainfo, Mapping) or not names:
        return None
    if meta.get(IN_TRUE_ORDER):
        return metainfo
    loaded = _loaded_by_its_run(meta, names, resumes) if task is None else None
    if loaded is None and main is not None and main.listed == names:
        loaded = main.names
    if not loaded or loaded == names:
        return metainfo
    kind, known = kind_of(metainfo), set(loaded)
    ordered = [*loaded, *(name for name in names if name not in known)]
    if len(ordered) != len(names):
        return metainfo
    return kind.with_names(metainfo, ordered, kind.traits(metainfo, {}))


def _loaded_by_its_run(
    meta: Settings, names: tuple[str, ...], resumes: bool
) -> tuple[str, ...] | None:
    """Return the names as the checkpoint's run numbered them, if its files are here."""
    dataset = get_setting(read_dump(meta.get('cfg')).get('train_dataloader'), 'dataset')
    if not isinstance(dataset, Mapping):
        return None
    # Only these keys, so that a checkpoint cannot lead to any code or any host.
    keys = 'type', '_scope_', 'data_root', 'data_prefix', 'ann_file'
    leaf: dict[str, Any] = {key: get_setting(leaves(dataset)[0], key) for key in keys}
    paths = annotation_paths(leaf).values()
    has_files = bool(paths) and all(map(os.path.exists, paths))
    if not str(leaf['type']).isidentifier() or not has_files:
        return None
    format = format_of(dataset_class(dict(type=leaf['type'])))
    if not format.has_own_order:
        return None
    if kind_of(meta.get('dataset_meta') or {}) is not CLASSES:
        return None
    found = format.read_names(leaf)
    if found is None:
        return None
    in_files = list(map(clean_name, found.names))
    loaded = tuple(format.in_stock_order(in_files, names))
    newer = [path for path in paths if _is_newer(path, meta)]
    is_same_list = sorted({*in_files} - {*found.placeholders}) == sorted(names)
    if resumes or not newer or is_same_list or loaded == names[: len(loaded)]:
        return loaded
    raise CheckpointError(
        f'the checkpoint lists the classes {quote_some(names)}, but its rows are in '
        f'the order of {newer[0]}, which has been written since and now has '
        f'{quote_some(loaded)}. If that was only copied, give it an earlier date: '
        'touch -t 200001010000 FILE. If it has changed, put the old one back, and the '
        'new one under another name.'
    )


def _is_newer(path: str, meta: Settings) -> bool:
    written = time.strftime('%Y%m%d_%H%M%S', time.localtime(os.path.getmtime(path)))
    return written > str(meta.get('time', ''))
