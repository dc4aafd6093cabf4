"""Draws the samples of a batch as the model gets them, with their labels."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import fileio
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from torch import Tensor

from ..loading.marks import files_of
from ..sources.routes import model_for, routes_of, serving
from ..toolboxes.common.drawing import Painter, can_draw
from ..toolboxes.common.models import normalisation_of
from ..toolboxes.common.pipelines import loads_annotations_late, transforms_of
from ..toolboxes.registry import image_input_of
from ..utils.context import using_source
from ..utils.errors import describe_error_briefly, list_some
from .datasets import Loaded, Part
from .page import Picture, as_url

#: A smaller image is enlarged before a class's name is written on it.
_LEAST_SIDE = 224
_MOST_NAMES = 6


class SampleDrawer:
    """Draws the samples of one source or set.

    Attributes:
        notes: Where the pictures are not quite what the model gets.
    """

    def __init__(self, runner: Runner, part: Part) -> None:
        self._runner, self._part = runner, part
        self._names = part.metainfo.get('classes') or ()
        self._is_late = loads_annotations_late(part.source.dataset)
        self._painter: Painter | None = None
        self.notes: list[str] = []
        if can_draw(part.scope):
            task = routes_of(runner.model).tasks[part.task]
            is_foreign = task.scope not in (None, runner.cfg.get('default_scope'))
            cfg = task.file or ({} if is_foreign else runner.cfg)
            self._painter = Painter(cfg, part.scope, part.metainfo)
        if self._is_late:
            self.notes.append(
                'Its labels are loaded after the image is transformed, so they are '
                'drawn on the image as it is in its file.'
            )

    def loading(self) -> AbstractContextManager[object]:
        """Return the context in which to load what is to be drawn."""
        transforms = transforms_of(self._part.source.dataset)
        return image_input_of(self._part.scope).showing_truth(transforms)

    def images(self, loaded: Loaded) -> list[tuple[np.ndarray | None, Any]]:
        """Return each sample's RGB image and data sample, as the model gets them."""
        runner, part = self._runner, self._part
        preprocessor = model_for(runner.model, part.name).data_preprocessor
        with torch.no_grad(), using_source(part.name), serving(runner.model, part.name):
            batch = preprocessor(copy.deepcopy(loaded.batch), part.eval_set is None)
        inputs, samples = _inputs_and_samples(batch)
        if isinstance(inputs, Tensor) and _are_samples(samples, len(inputs)):
            facts = normalisation_of(preprocessor)
            return [(_as_image(one, facts), s.cpu()) for one, s in zip(inputs, samples)]
        # A batch in a form of its own, as YOLOv5's or a semi-supervised model's.
        pairs = map(_first_branch, loaded.samples or _split(loaded.batch))
        return [(_as_image(inputs, {}), sample) for inputs, sample in pairs]

    def picture(
        self, image: np.ndarray | None, sample: Any, row: object, draws: bool = True
    ) -> Picture:
        """Return a sample with its labels drawn, its file and its classes."""
        known = [] if row is None else [(self._part.source.dataset, row)]
        files = files_of(sample, known)
        caption = [*files, *filter(None, [self._describe(sample, row)])]
        if image is None or not draws:
            return Picture(None, caption)
        if self._is_late and files:
            image = read_image(files[0])
        is_mixed = (
            len(_soft_labels(sample)) > 1
        )  # the toolbox would draw only one label
        if self._painter and isinstance(sample, BaseDataElement) and not is_mixed:
            image = self._paint(self._painter, image, sample)
        return Picture(as_url(image), caption)

    def _paint(self, painter: Painter, image: np.ndarray, sample: Any) -> np.ndarray:
        boxes = sample.get('gt_instances', {}).get('bboxes')
        if hasattr(boxes, 'tensor'):  # the preprocessor would have unwrapped them
            sample.gt_instances.bboxes = boxes.tensor
        if 'gt_label' in sample and (factor := _LEAST_SIDE / min(image.shape[:2])) > 1:
            image = cv2.resize(image, None, fx=factor, fy=factor, interpolation=0)
        try:
            return painter.draw(image, sample, truth=True)
        except Exception as error:  # the image is still worth seeing
            note = f'Its labels cannot be drawn: {describe_error_briefly(error)}'
            self.notes = list(dict.fromkeys([*self.notes, note]))
            return image

    def _describe(self, sample: Any, row: object) -> str:
        def name(label: int) -> object:
            return self._names[label] if 0 <= label < len(self._names) else label

        if len(shares := _soft_labels(sample)) > 1:
            words = [f'{name(n)} {share:.0%}' for n, share in shares.items()]
            words[0] = f'mixed with another image, as {words[0]}'
        else:
            counts = Counter(labels_of(sample)).most_common()
            words = [f'{name(n)}' + (f' ({c})' if c > 1 else '') for n, c in counts]
        words = [list_some(words, _MOST_NAMES)] if words else []
        return ': '.join(words if row is None else [f'row {row}', *words])


def labels_of(sample: Any) -> list[int]:
    """List the label of each object in a data sample, or those of its whole image."""
    if not isinstance(sample, BaseDataElement):
        return []
    labels = sample.get('gt_instances', {}).get('labels')
    if labels is None:
        labels = sample.get('gt_label', [])
    labels = torch.as_tensor(labels).flatten()
    is_one_hot = labels.is_floating_point()  # mmaction2's, with several labels
    return (labels.nonzero().flatten() if is_one_hot else labels).tolist()


def _soft_labels(sample: Any) -> dict[int, float]:
    """Return each class's share of an image, if Mixup or CutMix has made its target."""
    scores = sample.get('gt_score') if isinstance(sample, BaseDataElement) else None
    if not isinstance(scores, Tensor) or (scores == scores.round()).all():
        return {}
    return {n: share for n, share in enumerate(scores.flatten().tolist()) if share}


def read_image(path: str) -> np.ndarray:
    """Return an image file in RGB, decoded as the toolboxes decode it."""
    pixels = cv2.imdecode(np.frombuffer(fileio.get(path), np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise ValueError(f'{path} is no image that OpenCV can read.')
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _inputs_and_samples(batch: object) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        return batch.get('inputs'), batch.get('data_samples')
    return (batch[0], None) if isinstance(batch, Sequence) and batch else (batch, None)


def _are_samples(samples: object, count: int) -> bool:
    if not isinstance(samples, Sequence) or len(samples) != count:
        return False
    return all(isinstance(one, BaseDataElement) for one in samples)


def _split(batch: object) -> Iterator[dict[str, Any]]:
    """Yield the samples of a stream's batch."""
    inputs, samples = _inputs_and_samples(batch)
    inputs = inputs if isinstance(inputs, (Tensor, list, tuple)) else []
    samples = samples if _are_samples(samples, len(inputs)) else [None] * len(inputs)
    return (dict(inputs=one, data_samples=s) for one, s in zip(inputs, samples))


def _first_branch(sample: object) -> tuple[Any, Any]:
    inputs, data = _inputs_and_samples(sample)
    if isinstance(inputs, Mapping):
        key = next((key for key, one in inputs.items() if one is not None), None)
        return inputs.get(key), data.get(key) if isinstance(data, Mapping) else data
    return inputs, data


def _as_image(inputs: object, facts: Mapping[str, Any]) -> np.ndarray | None:
    """Undo a preprocessor's normalisation. Of a video, take the middle frame."""
    if not isinstance(inputs, (Tensor, np.ndarray)) or inputs.ndim < 2:
        return None
    values = torch.as_tensor(inputs).detach().float().cpu()
    values = values[(None,) * max(4 - values.ndim, 0)]
    axes = [n for n, size in enumerate(values.shape[:-2]) if size == 3]
    frames = values.movedim(axes[-1] if axes else -3, -1).flatten(0, -4)
    pixels = frames[len(frames) // 2].numpy()
    if pixels.shape[2] != 3:
        pixels = pixels[..., :1]
    if facts.get('mean') and facts.get('std') and len(facts['mean']) == pixels.shape[2]:
        pixels = pixels * facts['std'] + facts['mean']
    pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    if pixels.min() < -1 or not 2 < pixels.max() < 256:  # it is no 8-bit image
        pixels = 255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    pixels = pixels if facts.get('bgr_to_rgb') else pixels[..., ::-1]
    rgb = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    return np.ascontiguousarray(rgb.round().clip(0, 255).astype(np.uint8))
