"""What the toolboxes' pipelines remember, and what they leave out for a loss."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.structures import BaseDataElement

from ...compat.ancestry import is_a, is_stock
from ...errors import ConfigError
from .datasets import inside, leaves

#: Besides ``pipeline``, what says how a ``MultiImageMixDataset`` transforms a sample.
SWITCHES = ('_skip_type_keys', 'pipeline_types')
_RESIZES = ('mmdet.Resize', 'mmdet.ResizeShortestEdge')
_MOVES = re.compile('Resize|Crop|Flip|Shift|Affine|Rotate|Shear|Translate|Expand')


def steps_of(pipeline: object) -> list[Any]:
    """The transforms of a ``Compose``, or of a plain list of them."""
    steps = getattr(pipeline, 'transforms', pipeline)
    return list(steps) if isinstance(steps, (list, tuple)) else []


def transforms_of(dataset: object) -> Iterator[Any]:
    """Every transform that a sample goes through, nested ones too, in order."""

    def walk(pipeline: object) -> Iterator[Any]:
        for step in steps_of(pipeline):
            yield step
            yield from walk(getattr(step, 'transforms', None))

    for part in inside(dataset):
        yield from transforms_of(part)
    yield from walk(getattr(dataset, 'pipeline', None))


def remembers(transform: object) -> bool:
    """Whether it keeps earlier samples, as ``CachedMosaic`` and ``CachedMixUp`` do."""
    return hasattr(transform, 'results_cache')


def check_fit_for_loss(dataset: object) -> bool:
    """Refuse a pipeline that gives a loss no true targets.

    Returns whether ``scale_targets`` must mend its samples.
    """
    leaf, steps = leaves(dataset)[0], list(transforms_of(dataset))
    if is_a(leaf, 'mmpose.BaseCocoStyleDataset'):
        _find('GenerateTarget', steps, 'PackPoseInputs')
    if is_a(leaf, 'mmseg.BaseSegDataset'):
        _find('LoadAnnotations', steps, 'PackSegInputs')
    if not is_a(leaf, 'mmdet.BaseDetDataset'):
        return False
    if (place := _find('LoadAnnotations', steps, 'PackDetInputs')) is None:
        return False
    resizes = [step for step in steps[:place] if is_a(step, *_RESIZES)]
    others = [step for step in steps[:place] if step not in resizes]
    moving = [step for step in others if _MOVES.search(type(step).__name__)]
    has_map = getattr(steps[place], 'with_seg', False)
    if blocking := moving or (resizes if has_map else resizes[1:]):
        name = type(blocking[0]).__name__
        raise ConfigError(
            f'compute_loss needs annotations that fit the image, but its pipeline '
            f'loads them after {name}. Move LoadAnnotations before that, if its metric '
            'has an ann_file, or else remove compute_loss.'
        )
    return bool(resizes)


def scale_targets(sample: BaseDataElement) -> None:
    """Resize boxes and masks that were loaded after ``Resize``, as that would have."""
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


def augments_at_test_time(pipeline: object) -> bool:
    """Whether a pipeline's config gives each sample in several forms."""
    steps = (step for step in steps_of(pipeline) if isinstance(step, Mapping))
    return any('TestTimeAug' in str(step.get('type')) for step in steps)


def _find(name: str, steps: list[Any], last: str) -> int | None:
    """Where the targets are made; ``None`` if a user's own transform may make them."""
    for place, step in enumerate(steps):
        kinds = (kind.__name__ for kind in type(step).__mro__)
        if any(re.fullmatch(rf'{name}|Load\w*Annotations?', kind) for kind in kinds):
            return place
    if all(is_stock(type(step)) for step in steps):
        raise ConfigError(
            f'compute_loss needs targets, but its pipeline has no {name}. Add that of '
            f'the training pipeline before {last}, or remove compute_loss.'
        )
    return None
