"""Turns an image into each task's input, by its own test pipeline or by main's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Union

import numpy as np
from mmengine.dataset import Compose
from mmengine.registry import TRANSFORMS, DefaultScope
from torch import Tensor, nn

from ..compat.ancestry import ancestors, is_a
from ..toolboxes.registry import all_rows, image_input_of, qualified_name
from ..utils.errors import ConfigError, SampleError, describe_error
from ..utils.patching import intercepting
from ..utils.settings import Settings, type_name

#: A file, or pixels as OpenCV holds them: (height, width, 3), in BGR.
Image = Union[str, os.PathLike, np.ndarray]
#: The transforms that need a dataset's annotations.
_OF_ANNOTATIONS = re.compile(r'Load\w*Annotations?|GenerateTarget|KeypointConverter')


class ImagePipeline:
    """The test pipeline of a task, in three parts: load, transform and pack.

    Args:
        dataloader: The config of the task's test set.
        scope: The task's toolbox.
        metainfo: Of the task's classes.
    """

    def __init__(
        self, dataloader: Settings | None, scope: str | None, metainfo: Settings
    ) -> None:
        if dataloader is None:
            raise ConfigError(
                'it has no test pipeline. Add a set of this task to val_cfg.sources, '
                'or choose other tasks.'
            )
        self.scope, self._metainfo = scope, metainfo
        self.input = image_input_of(scope)
        steps = _built_steps(dataloader['dataset'], scope)
        if len(steps) < 2 or not is_a(steps[0], 'mmcv.LoadImageFromFile'):
            raise ConfigError(
                'its test pipeline does not begin with LoadImageFromFile, so it takes '
                'no single image. Choose other tasks.'
            )
        self._load, *self._steps, self._pack = steps
        self._follows_other_toolbox = False

    def load(self, image: Image) -> dict[str, Any]:
        """Return the pipeline's results after its first step."""
        if isinstance(image, np.ndarray):
            if self._load.color_type == 'color' and image.shape[2:] != (3,):
                raise SampleError(f'the image has shape {image.shape}. Give (H, W, 3).')
            pixels = image.astype(np.float32 if self._load.to_float32 else image.dtype)
            shapes = dict.fromkeys(('img_shape', 'ori_shape'), image.shape[:2])
            return dict(shapes, img=pixels, img_path=None)
        try:
            return self._load(dict(img_path=os.fspath(image)))
        except Exception as error:  # the toolboxes fail in several ways
            reason = describe_error(error)
            raise SampleError(f'{image} is no readable image ({reason}).') from error

    def transform(self, image: Image) -> dict[str, Any]:
        """Return the pipeline's results before its last step."""
        results = self.load(image)
        fields = self.input.fields(results['ori_shape'], self._metainfo)
        return Compose(self._steps)({**fields, **results})

    def pack(self, results: Settings) -> dict[str, Any]:
        """Return a batch of one, from ``transform`` of this pipeline or of main's."""
        fields = self.input.fields(results['ori_shape'], self._metainfo)
        return {key: [one] for key, one in self._pack({**results, **fields}).items()}

    def follow(self, main: ImagePipeline) -> None:
        """Get ready to pack what ``main`` transforms, or refuse to."""
        if main.scope == self.scope:
            self._pack = main._pack  # which keeps what its transforms have noted
            return
        plain = set(map(qualified_name, all_rows('plain_resizes')))
        others = [step for step in main._steps if ancestors(step)[0] not in plain]
        # `scale_factor` holds only the last of several.
        others += [step for step in main._steps if 'Resize' in type_name(step)][1:]
        if self.input.locates and (others or not self.input.takes_any_image):
            what = type_name(others[0]) if others else 'input'
            raise ConfigError(
                f"{self.scope} cannot trace a result back through the main task's "
                f'{what}. Let each task have its own pipeline, or choose other tasks.'
            )
        self._follows_other_toolbox = True

    def padding_like(
        self, inputs: Tensor, results: Settings, preprocessor: nn.Module
    ) -> AbstractContextManager[None]:
        """Return a context in which a task of another toolbox takes main's padding.

        Args:
            inputs, results: What main's preprocessor and pipeline made of the image.
            preprocessor: This task's.
        """

        def pad(preprocess: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            batch = preprocess(*args, **kwargs)
            height, width = batch['inputs'].shape[-2:]
            if inputs[..., :height, :width].equal(batch['inputs']):
                batch['inputs'] = inputs  # the same pixels, normalised alike
            x, y = results.get('scale_factor', (1, 1))
            image = (
                round(results['ori_shape'][0] * y),
                round(results['ori_shape'][1] * x),
            )
            whole = batch['inputs'].shape[-2], batch['inputs'].shape[-1]
            self.input.note_padding(batch['data_samples'][0], image, whole)
            return batch

        if not self._follows_other_toolbox:
            return nullcontext()
        return intercepting(preprocessor, 'forward', pad)


def _built_steps(dataset: Settings, scope: str | None) -> list[Any]:
    """Build the steps of a dataset and of the first that it wraps, from the inside."""
    scope = dataset.get('_scope_', scope)
    inner = dataset.get('dataset') or next(iter(dataset.get('datasets') or ()), None)
    steps = _built_steps(inner, scope) if isinstance(inner, Mapping) else []
    with DefaultScope.overwrite_default_scope(scope):
        return steps + [
            TRANSFORMS.build(step) if isinstance(step, Mapping) else step
            for step in dataset.get('pipeline') or ()
            if not _OF_ANNOTATIONS.fullmatch(type_name(step))
        ]
