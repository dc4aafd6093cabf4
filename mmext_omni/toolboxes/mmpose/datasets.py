"""How mmpose's datasets number their keypoints."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.logging import MessageHub

from ...compat.ancestry import is_a, keeps_stock
from ...compat.rows import stored_metainfo
from ...utils.errors import ConfigError, quote_some
from ...utils.settings import type_name
from ..common.coco import CocoFile
from ..common.formats import DatasetFormat, NamesInFiles
from ..common.keypoints import UNDESCRIBED, KeypointMetainfo
from ..common.metainfo import clean_name, metainfo_of
from ..common.pipelines import find_target_step, transforms_of
from ..common.renumbering import DROPPED, Renumbering

_KNOWN = ('keypoints', 'keypoints_visible', 'num_keypoints')
#: The transforms that go by the keypoint numbers in the dataset's metainfo.
_READS_METAINFO = re.compile('Flip|HalfBody|MixUp')
#: Bottom-up codecs, whose losses cannot leave out a keypoint's heatmap.
_WEIGHS_EVERY_KEYPOINT = (
    'mmpose.AssociativeEmbedding',
    'mmpose.DecoupledHeatmap',
    'mmpose.SPR',
)
#: The traits of a keypoint that only an annotation file names.
_DEFAULT_TRAITS = dict(
    upper=False, lower=False, colour=(255, 128, 0), weight=1.0, sigma=None, links=()
)


class Keypoints(DatasetFormat):
    """Keypoints, in the order of the COCO file's names, or else of the metainfo's."""

    target = 'keypoints'
    loaders = ('mmpose.BaseCocoStyleDataset',)

    def read_names(self, dataset: Any) -> NamesInFiles | None:
        if not str(dataset.ann_file).endswith('.json'):
            return None
        lists = [c.get('keypoints') or () for c in CocoFile(dataset).categories]
        distinct = {tuple(map(clean_name, names)) for names in lists if names}
        if len(distinct) != 1:
            return None
        (names,) = distinct
        # Some name only a part, as COCO-WholeBody does, or give numbers for names.
        is_whole_body = is_a(dataset, 'mmpose.CocoWholeBodyDataset')
        is_part = is_whole_body and len(names) < metainfo_of(dataset)['num_keypoints']
        return None if is_part or all(map(str.isdigit, names)) else NamesInFiles(names)

    def in_stock_order(
        self, in_files: Sequence[Any], in_config: Sequence[Any]
    ) -> list[Any]:
        spelling = {_normalised(name): name for name in in_config}
        respelt = [spelling.get(_normalised(name), name) for name in in_files]
        is_moved = any(
            name in in_config and name != listed
            for name, listed in zip(respelt, in_config)
        )
        if is_moved and len(respelt) == len(in_config):
            return respelt
        return list(in_config)  # any other names are synonyms, as CrowdPose's are

    def has_labelled_rows(self, dataset: Any) -> bool:
        return True  # `renumber` refuses rows without them

    def check_can_train(self, dataset: Any, renumbering: Renumbering) -> None:
        lacks = [
            name
            for n, name in enumerate(renumbering.names)
            if n not in renumbering.table
        ]
        if not lacks:
            return
        for step in transforms_of(dataset):
            encoder = getattr(step, 'encoder', None)
            has_heatmaps = getattr(encoder, 'generate_keypoint_heatmaps', True)
            if is_a(encoder, *_WEIGHS_EVERY_KEYPOINT) and has_heatmaps:
                raise ConfigError(
                    f'it lacks the keypoints {quote_some(lacks)}, and the heatmaps of '
                    f'{type_name(encoder)} would teach the model that they are never '
                    'there. Set classes in train_cfg to the keypoints that all sources '
                    'have, or give this source a task of its own.'
                )

    def check_fit_for_loss(self, steps: Sequence[Any]) -> None:
        find_target_step('GenerateTarget', steps, 'PackPoseInputs')

    def before_scoring(self, dataset: Any) -> None:
        # A `CocoMetric` with no `ann_file` takes that of the dataset built last.
        key = f'{dataset.metainfo["dataset_name"]}_ann_file'
        MessageHub.get_current_instance().update_info(key, dataset.ann_file)

    def load_only(self, dataset: Any, names: Sequence[Any]) -> None:
        keypoints, metainfo = KeypointMetainfo(), stored_metainfo(dataset)
        if tuple(names) != keypoints.names(metainfo):
            traits: dict[str, Any] = {
                name: dict(_DEFAULT_TRAITS, swap=None) for name in names
            }
            traits.update(keypoints.traits(metainfo, {}))
            metainfo.update(keypoints.with_names(metainfo, names, traits))
            metainfo[UNDESCRIBED] = [n for n in names if traits[n]['swap'] is None]

    def check_pipeline(self, dataset: Any, may_convert: bool) -> None:
        steps = list(transforms_of(dataset))
        for place, step in enumerate(steps):
            if not is_a(step, 'mmpose.KeypointConverter'):
                continue
            if not may_convert or any(map(_reads_metainfo, steps[place + 1 :])):
                raise ConfigError(
                    'its pipeline has a KeypointConverter, after which a flip would '
                    "swap the wrong keypoints. Remove it, and labels='own': keypoints "
                    "go by name, and labels=dict(old='new') renames them. To "
                    "interpolate keypoints, use the converter inside mmpose's "
                    'CombinedDataset.'
                )

    def check_rows(self, dataset: Any, count: int) -> None:
        points = next(
            (r['keypoints'] for r in dataset.data_list if 'keypoints' in r), None
        )
        if points is not None and points.shape[1] != count:
            raise ConfigError(
                f'{dataset.ann_file} has {points.shape[1]} keypoints for an object, '
                f'but its metainfo names {count}. Give its dataset the type, or the '
                'metainfo=dict(from_file=...), that describes them.'
            )

    def renumber(self, dataset: Any, renumbering: Renumbering, scored: bool) -> None:
        kept = [old for old, new in enumerate(renumbering.table) if new != DROPPED]
        new = [renumbering.table[old] for old in kept]
        for key in {key for row in dataset.data_list for key in row} - set(_KNOWN):
            if 'keypoint' in key or 'joint' in key:
                raise ConfigError(
                    f"its keypoints are not the model's, and its field {key!r} cannot "
                    "be mapped. Convert its annotations to the model's keypoints."
                )
        has_points = any('keypoints' in row for row in dataset.data_list)
        if not (has_points or keeps_stock(dataset, 'get_data_info')):
            raise ConfigError(
                "its keypoints are not the model's, and only its get_data_info makes "
                'them. Let load_data_list give them.'
            )
        rows = [
            _with_keypoints_moved(row, kept, new, len(renumbering.names))
            for row in dataset.data_list
        ]
        is_topdown = dataset.data_mode == 'topdown'
        dataset.data_list = [
            row for row in rows if scored or not is_topdown or row['num_keypoints']
        ]


def _normalised(name: str) -> str:
    return re.sub(r'[\W_]', '', name.casefold())


def _reads_metainfo(step: object) -> bool:
    weighs = getattr(step, 'use_dataset_keypoint_weights', False)
    return weighs or bool(_READS_METAINFO.search(type_name(step)))


def _with_keypoints_moved(
    row: dict[str, Any], kept: list[int], new: list[int], count: int
) -> Any:
    """Return a row of ``count`` keypoints, with those at ``kept`` moved to ``new``."""
    if 'keypoints' not in row:  # an image with no object
        return row
    old, seen = row['keypoints'], row['keypoints_visible']
    points = np.zeros((len(old), count, old.shape[2]), old.dtype)
    points[:, new] = old[:, kept]
    # The second value tells a head that predicts visibility which ones are labelled.
    visible = np.zeros((len(old), count, 2), seen.dtype)
    visible[:, new, 0] = seen[:, kept]
    visible[:, new, 1] = 1
    counts = np.count_nonzero(visible[..., 0], axis=1).tolist()
    is_list = isinstance(row.get('num_keypoints'), list)
    return dict(
        row,
        keypoints=points,
        keypoints_visible=visible if len(new) < count else visible[..., 0],
        num_keypoints=counts if is_list else sum(counts),
    )


class Combined(DatasetFormat):
    """mmpose's own way to join datasets, which converts keypoints by itself."""

    target = 'keypoints'
    relabels_parts = True

    def has_labelled_rows(self, dataset: Any) -> bool:
        return False


FORMATS = {
    'mmpose.BaseCocoStyleDataset': Keypoints(),
    'mmpose.CombinedDataset': Combined(),
}
