"""What a dataset's labels really stand for, which its ``metainfo`` may not say."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from mmengine import fileio

from ...compat.ancestry import is_a
from ...settings import setting
from .datasets import paths_of

_COCO = 'mmdet.CocoDataset'


def class_names(leaf: Any) -> list[str] | None:
    """The name of each label, or ``None`` if the dataset names none."""
    names = _metainfo(leaf).get('classes')
    if is_a(leaf, _COCO) and hasattr(leaf, 'cat_ids'):
        # It numbers them in the order of its file, whatever the order in `metainfo`.
        by_id = _categories(leaf)
        return (
            [by_id[number] for number in leaf.cat_ids] if by_id else list(names or ())
        )
    # mmpretrain numbers the sorted folders, whatever the order in `classes`.
    if _goes_by_folders(leaf):
        return list(leaf.folder_to_idx)
    return None if names is None or isinstance(names, str) else list(names)


def files_name_classes(leaf: object) -> bool:
    """Whether its annotations have names. If not, only the config says what 0 is."""
    return is_a(leaf, _COCO, 'mmdet.XMLDataset') or _goes_by_folders(leaf)


def renumbers_masks(leaf: object) -> bool:
    """Whether mmseg took its ``classes`` for a choice among those of its type."""
    return bool(getattr(leaf, 'label_map', None))


def scores_only_present_classes(leaf: object) -> bool:
    """Whether its metrics skip a class that neither truth nor prediction has."""
    return is_a(leaf, 'mmseg.BaseSegDataset')


def without_copied_classes(
    base: Mapping[str, Any], own: Mapping[str, Any]
) -> Mapping[str, Any]:
    """mmpretrain lets ``metainfo`` win over ``classes``, even one that was copied."""
    if 'classes' not in own or not isinstance(base.get('metainfo'), Mapping):
        return base
    metainfo = {k: v for k, v in base['metainfo'].items() if k != 'classes'}
    return {**base, 'metainfo': metainfo}


def keypoint_names(dataset: object) -> list[str] | None:
    """The name of each keypoint of an mmpose dataset."""
    by_id = _metainfo(dataset).get('keypoint_id2name')
    return by_id and [by_id[number] for number in sorted(by_id)]


def with_classes_of_files(leaf: Mapping[str, Any], kind: object) -> Mapping[str, Any]:
    """A config of the class ``kind`` that loads every class which its files name."""
    metainfo = dict(leaf.get('metainfo') or {})
    if is_a(kind, _COCO) and (by_id := _categories(leaf)):
        metainfo.update(classes=tuple(by_id.values()), palette=None)
    elif is_a(kind, 'mmpretrain.CustomDataset') and not leaf.get('ann_file'):
        metainfo.update({} if leaf.get('split') else dict(classes=None))
    else:
        return leaf
    return {**leaf, 'metainfo': metainfo}


def with_classes(metainfo: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """A dataset's ``metainfo`` for these of its classes, in this order."""
    changed = dict(metainfo, classes=names)
    if isinstance(palette := metainfo.get('palette'), (list, tuple)):
        colours = dict(zip(metainfo['classes'], palette))
        changed['palette'] = [colours.get(name, (0, 0, 0)) for name in names]
    return changed


def labels_pixels(leaf: object) -> bool:
    """Whether its semantic maps use its classes. Those beside COCO's boxes do not."""
    return not is_a(leaf, _COCO) or 'stuff_classes' in _metainfo(leaf)


def ignore_index(leaf: object) -> int:
    """The label of pixels that count for nothing."""
    return getattr(leaf, 'ignore_index', 255)


def _goes_by_folders(leaf: object) -> bool:
    folders = getattr(leaf, 'folder_to_idx', ())
    return bool(set(folders) & set(_metainfo(leaf).get('classes') or ()))


def _metainfo(dataset: object) -> Mapping[str, Any]:
    metainfo = getattr(dataset, 'metainfo', None)
    return metainfo if isinstance(metainfo, Mapping) else {}


def _categories(leaf: object) -> dict[int, str]:
    """Names by id. Found by search, since parsing all of COCO takes ten seconds."""
    data = fileio.get(paths_of(leaf)['ann_file'], setting(leaf, 'backend_args'))
    for match in re.finditer(rb'"categories"\s*:\s*(?=\[\s*\{)', data):
        found, _ = json.JSONDecoder().raw_decode(data[match.end() :].decode())
        if all({'id', 'name'} <= set(category) for category in found):
            return {category['id']: category['name'] for category in found}
    return {}
