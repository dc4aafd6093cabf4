"""How mmdet's datasets number their classes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from xml.etree import ElementTree

from mmengine import fileio
from mmengine.structures import BaseDataElement

from ...compat.ancestry import is_a
from ...compat.rows import stored_metainfo
from ...utils.errors import ConfigError
from ...utils.settings import Settings, type_name
from ..common.coco import Category, CocoFile
from ..common.formats import DatasetFormat, Masks, NamesInFiles
from ..common.metainfo import ClassMetainfo, metainfo_of
from ..common.pipelines import find_target_step, transforms_of
from ..common.renumbering import DROPPED, Renumbering
from ..common.rows import has_masks

_RESIZES = ('mmdet.Resize', 'mmdet.ResizeShortestEdge')
_MOVES = re.compile('Resize|Crop|Flip|Shift|Affine|Rotate|Shear|Translate|Expand')


class Boxes(DatasetFormat):
    """Rows with ``instances``, numbered as the metainfo says once they are loaded."""

    target = 'boxes'

    def check_fit_for_loss(self, steps: Sequence[Any]) -> Callable[[Any], None] | None:
        place = find_target_step('LoadAnnotations', steps, 'PackDetInputs')
        if place is None:
            return None
        resizes = [step for step in steps[:place] if is_a(step, *_RESIZES)]
        others = [step for step in steps[:place] if step not in resizes]
        moving = [step for step in others if _MOVES.search(type_name(step))]
        has_map = getattr(steps[place], 'with_seg', False)
        blocking = moving or (resizes if has_map else resizes[1:])
        if blocking:
            raise ConfigError(
                'compute_loss needs annotations that fit the image, but its pipeline '
                f'loads them after {type_name(blocking[0])}. Move LoadAnnotations '
                'before that, if its metric has an ann_file, or else remove '
                'compute_loss.'
            )
        return _scale_targets if resizes else None

    def before_scoring(self, dataset: Any) -> None:
        # A copy of an instance segmentor's set may have only boxes.
        loading = [t for t in transforms_of(dataset) if getattr(t, 'with_mask', False)]
        if loading and has_masks(dataset) is False:
            for transform in loading:
                transform.with_mask = False


class Coco(Boxes):
    """A COCO file. Labels follow the order of its categories, not of ``metainfo``."""

    loaders: tuple[str, ...] = ('mmdet.CocoDataset',)
    has_own_order = True

    def has_names_in_files(self, dataset: Any) -> bool:
        return True

    def read_names(self, dataset: Any) -> NamesInFiles | None:
        file = CocoFile(dataset)
        names = [category['name'] for category in self._in_order(file.categories)]
        return NamesInFiles(
            names, [category['name'] for category in file.placeholders()]
        )

    def _in_order(self, categories: list[Category]) -> list[Category]:
        return categories

    def has_unsorted_ids(self, dataset: Any) -> bool:
        ids = [category['id'] for category in CocoFile(dataset).categories]
        return ids != sorted(ids)

    def load_only(self, dataset: Any, names: Sequence[Any]) -> None:
        super().load_only(dataset, names)
        if not names:
            dataset.COCOAPI = partial(_read_without_categories, dataset.COCOAPI)

    def true_metainfo(self, dataset: Any) -> Settings:
        metainfo = metainfo_of(dataset)
        by_id = {
            category['id']: category['name']
            for category in CocoFile(dataset).categories
        }
        ids = getattr(dataset, 'cat_ids', None)
        if ids is None or not by_id.keys() >= set(ids):  # a subclass with other ids
            return metainfo
        classes = ClassMetainfo()
        names = [by_id[cat_id] for cat_id in ids]
        if tuple(names) == classes.names(metainfo):
            return metainfo
        return classes.with_names(metainfo, names, classes.traits(metainfo, {}))

    def renumber(self, dataset: Any, renumbering: Renumbering, scored: bool) -> None:
        if hasattr(dataset, 'cat_ids'):  # `filter_empty_gt` reads them
            labels = zip(dataset.cat_ids, renumbering.table)
            dataset.cat2label = {
                cat_id: new for cat_id, new in labels if new != DROPPED
            }
            dataset.cat_ids = list(dataset.cat2label)
        super().renumber(dataset, renumbering, scored)


def _read_without_categories(read: Any, path: str) -> Any:
    api = read(path)
    api.dataset.setdefault('categories', [])
    return api


class Objects365(Coco):
    """An Objects365 file, whose categories are numbered in the order of their ids."""

    loaders = ('mmdet.Objects365V1Dataset', 'mmdet.Objects365V2Dataset')

    def _in_order(self, categories: list[Category]) -> list[Category]:
        return sorted(categories, key=lambda category: category['id'])


class Lvis(Coco):
    """An LVIS file, of which every category is loaded, whatever ``metainfo`` lists."""

    loaders = ('mmdet.LVISV05Dataset', 'mmdet.LVISV1Dataset')

    def in_stock_order(
        self, in_files: Sequence[Any], in_config: Sequence[Any]
    ) -> list[Any]:
        return list(in_files)


class Panoptic(Coco):
    """A COCO panoptic file, which says which classes are things and which stuff."""

    def load_only(self, dataset: Any, names: Sequence[Any]) -> None:
        super().load_only(dataset, names)
        categories = CocoFile(dataset).categories
        stuff = {
            category['name'] for category in categories if not category.get('isthing')
        }
        stored_metainfo(dataset).update(
            thing_classes=tuple(name for name in names if name not in stuff),
            stuff_classes=tuple(name for name in names if name in stuff),
        )


class Xml(Boxes):
    """XML files, one an image, that name objects. mmdet skips any unlisted name."""

    loaders = ('mmdet.XMLDataset',)

    def has_names_in_files(self, dataset: Any) -> bool:
        return True

    def read_names(self, dataset: Any) -> NamesInFiles | None:
        folder = os.path.join(dataset.sub_data_root, dataset.ann_subdir)
        backend = fileio.get_file_backend(folder, backend_args=dataset.backend_args)
        names = set()
        for image in fileio.list_from_file(
            dataset.ann_file, backend_args=dataset.backend_args
        ):
            root = ElementTree.fromstring(backend.get(f'{folder}/{image}.xml'))
            names |= {element.findtext('name') for element in root.findall('object')}
        return NamesInFiles(sorted(filter(None, names)))

    def in_stock_order(
        self, in_files: Sequence[Any], in_config: Sequence[Any]
    ) -> list[Any]:
        return list(in_config)


class SemanticMasks(Masks):
    """mmdet's copy of mmseg's datasets."""

    loaders = ('mmdet.BaseSegDataset', 'mmdet.ADE20KSegDataset')


FORMATS = {
    'mmdet.BaseDetDataset': Boxes(),
    'mmdet.CocoDataset': Coco(),
    'mmdet.Objects365V1Dataset': Objects365(),
    'mmdet.Objects365V2Dataset': Objects365(),
    'mmdet.LVISV05Dataset': Lvis(),
    'mmdet.CocoPanopticDataset': Panoptic(),
    'mmdet.XMLDataset': Xml(),
    'mmdet.WIDERFaceDataset': Boxes(),
    'mmdet.BaseSegDataset': SemanticMasks(),
}


def _scale_targets(sample: BaseDataElement) -> None:
    """Resize boxes and masks that were loaded after ``Resize``, to fit the image."""
    scale = sample.scale_factor
    height, width = (round(n * s) for n, s in zip(sample.ori_shape, scale[::-1]))
    for instances in (sample.gt_instances, sample.get('ignored_instances', ())):
        if 'bboxes' in instances:
            boxes = getattr(instances.bboxes, 'tensor', instances.bboxes)
            boxes.mul_(boxes.new_tensor([*scale, *scale]))
            boxes[:, 0::2].clamp_(0, width)
            boxes[:, 1::2].clamp_(0, height)
        if 'masks' in instances:
            masks = instances.masks.resize((height, width))
            instances.masks = masks.pad(sample.img_shape[:2])
