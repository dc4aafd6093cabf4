"""Keypoints as a kind of classes: their ``metainfo``, and their order in predictions.

The metainfo is mmpose's, which other toolboxes with keypoints follow.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine.structures import BaseDataElement

from ...utils.errors import ConfigError
from ...utils.settings import Settings
from .metainfo import CLASSES, ClassMetainfo, Traits, clean_name
from .samples import change_samples

#: The metainfo's key for the keypoints of which only the name is known, from an
#: annotation file.
UNDESCRIBED = 'undescribed_keypoints'
#: The keys that count keypoints, and the parts of a model in which they do.
KEYPOINT_COUNTS = ('out_channels', 'num_joints', 'num_keypoints')
KEYPOINTS_COUNTED_IN = ('head', 'head.pose_cfg', 'head.decoder', 'head.head_module_cfg')
#: The keys with which a metric's config itself says which keypoint is which.
KEYPOINT_CONVERTERS = ('gt_converter', 'pred_converter')


class KeypointMetainfo(ClassMetainfo):
    """A pose model's classes are its keypoints, with their pairs, links and sigmas."""

    noun, plural = 'keypoint', 'keypoints'

    def names(self, metainfo: Settings) -> tuple[str, ...]:
        by_id = metainfo['keypoint_id2name']
        return tuple(clean_name(by_id[number]) for number in sorted(by_id))

    def traits(self, metainfo: Settings, renames: Mapping[str, str]) -> Traits:
        old_names = self.names(metainfo)
        names = [renames.get(name, name) for name in old_names]
        links = list(zip(metainfo['skeleton_links'], metainfo['skeleton_link_colors']))
        return {
            name: dict(
                swap=names[metainfo['flip_indices'][number]],
                upper=number in metainfo['upper_body_ids'],
                lower=number in metainfo['lower_body_ids'],
                colour=metainfo['keypoint_colors'][number],
                weight=_item_or(metainfo['dataset_keypoint_weights'], number, 1.0),
                sigma=_item_or(metainfo['sigmas'], number, None),
                links=[
                    (names[end if start == number else start], colour)
                    for (start, end), colour in links
                    if number in (start, end)
                ],
            )
            for number, name in enumerate(names)
            if old_names[number] not in metainfo.get(UNDESCRIBED, ())
        }

    def check_same(self, name: str, traits: Settings, models: Settings) -> None:
        """Accept any keypoint, since a flip swaps the model's pairs."""

    def check_complete(self, names: Sequence[str], traits: Traits) -> None:
        for name in names:
            if name not in traits:
                raise ConfigError(
                    f'no metainfo describes the keypoint {name!r}, so a flip cannot '
                    'tell its mirror image. Give a source that has it its metainfo.'
                )
            swap = traits[name]['swap']
            if swap not in names:
                raise ConfigError(
                    f'a flip swaps {name!r} with {swap!r}, which the model would lack. '
                    'Give it both keypoints, or neither.'
                )
            if traits[swap]['swap'] != name:
                raise ConfigError(
                    f'a flip would turn {name!r} into {swap!r}, and that into '
                    f'{traits[swap]["swap"]!r}. Rename both keypoints of a pair.'
                )

    def with_names(
        self, metainfo: Settings, names: Sequence[str], traits: Traits
    ) -> dict[str, Any]:
        numbers = {name: number for number, name in enumerate(names)}
        known = [traits[name] for name in names]
        swaps = [numbers.get(trait['swap'], n) for n, trait in enumerate(known)]
        links = {
            tuple(sorted((number, numbers[other]))): colour
            for number, trait in enumerate(known)
            for other, colour in trait['links']
            if other in numbers
        }
        sigmas = [trait['sigma'] for trait in known if trait['sigma'] is not None]
        if sigmas:  # where a dataset gives none, as MPII, the most lenient of the rest
            sigmas = [trait['sigma'] or max(sigmas) for trait in known]
        return dict(
            {key: value for key, value in metainfo.items() if key != UNDESCRIBED},
            num_keypoints=len(names),
            keypoint_id2name=dict(enumerate(names)),
            keypoint_name2id=numbers,
            upper_body_ids=[n for n, trait in enumerate(known) if trait['upper']],
            lower_body_ids=[n for n, trait in enumerate(known) if trait['lower']],
            flip_indices=swaps,
            flip_pairs=[(swap, n) for n, swap in enumerate(swaps) if swap != n],
            keypoint_colors=np.array([trait['colour'] for trait in known], np.uint8),
            num_skeleton_links=len(links),
            skeleton_links=list(links),
            skeleton_link_colors=np.array(list(links.values()), np.uint8),
            dataset_keypoint_weights=np.array([k['weight'] for k in known], np.float32),
            sigmas=np.array(sigmas, np.float32),
        )


def _item_or(values: Sequence[Any], number: int, default: object) -> Any:
    return values[number] if number < len(values) else default


@dataclass(frozen=True)
class KeypointSelection:
    """Takes the keypoints at ``places``, in that order, of the model's ``count``."""

    places: Sequence[int]
    count: int

    def __call__(self, data: object) -> Any:
        """Return a copy of a model's outputs with those keypoints alone."""
        return change_samples(data, self._new_fields, 'pred_')

    def _new_fields(self, sample: BaseDataElement) -> dict[str, Any]:
        new = {}
        for key in {'gt_instances', 'pred_instances'} & set(sample.keys()):
            fields = sample.get(key).items()
            points = {k: self._take(k, v) for k, v in fields if 'keypoint' in k}
            new[key] = sample.get(key).new()  # with its boxes and head sizes
            new[key].set_data(points)
        if 'pred_fields' in sample:
            maps = sample.pred_fields.items()
            taken = {k: v[list(self.places)] for k, v in maps if len(v) == self.count}
            new['pred_fields'] = sample.pred_fields.new(**taken)
        return new

    def _take(self, key: str, values: Any) -> Any:
        if np.ndim(values) < 2:
            return values
        values = values[:, list(self.places)]
        has_weights = key == 'keypoints_visible' and values.ndim == 3
        return values[..., 0] if has_weights else values


KEYPOINTS = KeypointMetainfo()


def kind_of(metainfo: Settings) -> ClassMetainfo:
    """Return ``KEYPOINTS`` for the metainfo of a pose dataset, and else ``CLASSES``."""
    return KEYPOINTS if 'keypoint_id2name' in metainfo else CLASSES


def names_in(metainfo: Settings) -> tuple[str, ...] | None:
    """Return the classes, or the keypoints, that a metainfo names."""
    return kind_of(metainfo).names(metainfo)
