"""How mmdet's metrics are fitted to a set's classes."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

from ...compat.ancestry import owner_of
from ...utils.errors import ConfigError
from ...utils.settings import type_name
from ..common.coco import Category, changed_api
from ..common.metainfo import clean_name
from ..common.metrics import MetricRules, ScoredClasses, ScoresOwnFiles

_PRECISIONS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
_AREAS = dict(s=(0, 32**2), m=(32**2, 96**2), l=(96**2, math.inf))
_RECALLS = ('AR@100', 'AR@300', 'AR@1000', 'AR_s@1000', 'AR_m@1000', 'AR_l@1000')


class Coco(MetricRules):
    """Rules for ``CocoMetric``.

    The metric gets a copy of its annotations with the model's names, in which merged
    classes are one category.
    """

    def needs_own_classes(self, metric: Any) -> bool:
        return False

    def order(self, metric: Any) -> Sequence[str] | None:
        # pycocotools sorts by id, and mmdet takes its results in the order of labels.
        api = self._api(metric)
        if api is None:
            return None
        names = _main_ids(api)
        return sorted(names, key=names.__getitem__)

    def known_keys(self, metric: Any) -> list[str]:
        # The metric reports nothing for a model that detects nothing.
        if owner_of(type(metric), 'compute_metrics') != 'mmdet.CocoMetric':
            return []
        keys = []
        for kind in metric.metrics:
            if kind == 'proposal_fast':
                keys += [f'AR@{count}' for count in metric.proposal_nums]
            elif kind == 'proposal':
                keys += metric.metric_items or _RECALLS
            else:
                items = metric.metric_items or _PRECISIONS
                classes = metric.dataset_meta['classes'] if metric.classwise else ()
                keys += [f'{kind}_{item}' for item in items]
                keys += [f'{name}_precision' for name in classes]
        return keys

    def scores_of_no_predictions(self, metric: Any) -> dict[str, float]:
        keys = self.known_keys(metric)
        if not keys or metric.format_only:
            return {}
        objects = [
            one for one in self._api(metric).anns.values() if not one.get('iscrowd')
        ]
        scores = dict.fromkeys(keys, 0.0)
        # As pycocotools marks a size, and mmdet a class, that has no objects.
        for key in keys:
            if size := re.search(r'_([sml])(@\d+)?$', key):
                low, high = _AREAS[size[1]]
                if not any(low <= one['area'] <= high for one in objects):
                    scores[key] = -1.0
        present = {one['category_id'] for one in objects}
        for name, number in zip(metric.dataset_meta['classes'], metric.cat_ids):
            if metric.classwise and number not in present:
                scores[f'{name}_precision'] = math.nan
        return scores

    def _api(self, metric: Any) -> Any:
        return metric._coco_api

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        api = self._api(metric)
        if api is None:  # the metric takes the truth from the samples
            return {}
        scores_masks = (
            'segm' in getattr(metric, 'metrics', ()) and not metric.format_only
        )
        objects = api.anns.values() if scores_masks else ()
        if objects and not any(one.get('segmentation') for one in objects):
            raise ConfigError(
                "its objects have no masks, so 'segm' cannot be scored. Give it "
                "evaluator=dict(metric='bbox')."
            )
        categories = self._scored_categories(metric, classes)
        if categories == list(api.cats.values()):
            return {}
        labels = {
            number: classes.label_of.get(clean_name(category['name']))
            for number, category in api.cats.items()
        }
        ids = {old: categories[n]['id'] for old, n in labels.items() if n is not None}
        return self._with_categories(api, categories, ids)

    def _scored_categories(self, metric: Any, classes: ScoredClasses) -> list[Category]:
        """Return a category of the metric's file for each label, under its new name."""
        api = self._api(metric)
        main_ids = _main_ids(api)
        ids: dict[int, Any] = {}
        for name, label in classes.label_of.items():
            if name not in main_ids:
                raise ConfigError(
                    f'its dataset has the class {name!r}, which the ann_file of its '
                    f'{type_name(metric)} lacks. Give both the same file.'
                )
            ids[label] = min(main_ids[name], ids.get(label, main_ids[name]))
        return [
            dict(api.cats[ids[n]], name=name) for n, name in enumerate(classes.names)
        ]

    def _with_categories(
        self, api: Any, categories: list[Category], ids: dict[Any, Any]
    ) -> dict[str, Any]:
        annotations = _renumbered(api.dataset.get('annotations', ()), ids)
        api = changed_api(api, categories=categories, annotations=annotations)
        api.img_ann_map, api.cat_img_map = api.imgToAnns, api.catToImgs
        return dict(_coco_api=api, cat_ids=[c['id'] for c in categories])


def _main_ids(api: Any) -> dict[str, Any]:
    """Return each name's category id. Of two ids, take that with more annotations."""
    used = getattr(api, 'cat_img_map', {})
    by_use = sorted(api.cats.values(), key=lambda c: len(used.get(c['id'], ())))
    return {clean_name(c['name']): c['id'] for c in by_use}


def _renumbered(annotations: Any, ids: dict[Any, Any]) -> list[dict[str, Any]]:
    kept = (ann for ann in annotations if ann['category_id'] in ids)
    return [dict(ann, category_id=ids[ann['category_id']]) for ann in kept]


class Lvis(Coco):
    """Rules for ``LVISMetric``, which allow no class to be dropped or merged.

    Its lists of absent classes and its frequency groups need every category.
    """

    def _api(self, metric: Any) -> Any:
        return metric._lvis_api

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        classes.refuse_changes(metric)
        return super().overrides(metric, classes)

    def _with_categories(
        self, api: Any, categories: list[Category], ids: dict[Any, Any]
    ) -> dict[str, Any]:
        renamed = copy.copy(api)
        renamed.cats = {category['id']: category for category in categories}
        return dict(_lvis_api=renamed, cat_ids=list(renamed.cats))


class Panoptic(Coco):
    """Rules for ``CocoPanopticMetric``.

    It reads the segments from image files, so two kinds of stuff cannot be merged.
    """

    def order(self, metric: Any) -> Sequence[str] | None:
        return None

    def _with_categories(
        self, api: Any, categories: list[Category], ids: dict[Any, Any]
    ) -> dict[str, Any]:
        for old, new in ids.items():
            if old != new and not api.cats[old]['isthing']:
                raise ConfigError(
                    f'labels makes one class of the stuff {api.cats[old]["name"]!r} '
                    f'and {api.cats[new]["name"]!r}, which would stay two segments. '
                    'Merge them in the annotations, or drop one.'
                )
        annotations = [
            dict(image, segments_info=_renumbered(image['segments_info'], ids))
            for image in api.dataset.get('annotations', ())
        ]
        api = changed_api(api, categories=categories, annotations=annotations)
        api.img_ann_map, api.cat_img_map = api.imgToAnns, api.catToImgs
        return dict(_coco_api=api, categories=api.cats)


RULES = {
    'mmdet.CocoMetric': Coco(),
    'mmdet.LVISMetric': Lvis(),
    'mmdet.CocoPanopticMetric': Panoptic(),
    **dict.fromkeys(
        (
            'mmdet.CityScapesMetric',
            'mmdet.CocoOccludedSeparatedMetric',
            'mmdet.OpenImagesMetric',
            'mmdet.OVCocoMetric',
        ),
        ScoresOwnFiles(),
    ),
}
