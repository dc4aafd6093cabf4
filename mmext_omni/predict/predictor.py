"""``OmniPredictor``: every task's result for an image."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np
import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.structures import BaseDataElement

from ..export.plain_config import plain_config
from ..export.trained_run import TrainedRun
from ..sources.config_files import find_config
from ..toolboxes.common.drawing import Painter
from ..utils.errors import error_context
from ..utils.settings import Settings
from .one_pass import OnePass
from .pipelines import Image, ImagePipeline


class OmniPredictor:
    """Runs all tasks of a trained model on an image.

    A tied module runs once for the tasks that give it the same input, and have the same
    settings and BatchNorm statistics in it.

    Args:
        config: The run's config, or its file.
        checkpoint: A path or a URL. If the run had an EMA, those weights are used.
        tasks: The tasks to run. By default all.
        main_pipeline: Give every task the main task's test pipeline and padding.
        device: By default a GPU, if there is one.
        cfg_options: Changes to the config, by their dotted keys.

    Attributes:
        model: The ``OmniModel``.
        metainfo: The ``classes`` of each task, and whatever else its dataset said.
    """

    def __init__(
        self,
        config: Config | str | os.PathLike[str],
        checkpoint: str | os.PathLike[str],
        tasks: Sequence[str] | None = None,
        main_pipeline: bool = False,
        device: str | torch.device | None = None,
        cfg_options: Settings | None = None,
    ) -> None:
        if isinstance(config, (str, os.PathLike)):
            config = Config.fromfile(find_config(os.fspath(config)))
        self._cfg = cfg = copy.deepcopy(config)
        cfg.merge_from_dict(dict(cfg_options or {}))
        self._scope = cfg.get('default_scope') or 'mmengine'
        with DefaultScope.overwrite_default_scope(self._scope):
            run = TrainedRun(cfg, os.fspath(checkpoint))
            routes = run.model.routes
            names = [tasks] if isinstance(tasks, str) else tasks or routes.tasks
            chosen = dict(run.choose(task, None) for task in names)
            #: In the model's order, so that the main task runs first.
            self._sources = {t: chosen[t] for t in routes.tasks if t in chosen}
            run.load(self._sources, cfg_options or ())
            self.metainfo = {
                task: run.meta_of(task).get('dataset_meta', {})
                for task in self._sources
            }
            self._pipelines = {task: _pipeline_of(run, task) for task in self._sources}
            self._common = _pipeline_of(run, routes.main) if main_pipeline else None
            for task, pipeline in self._pipelines.items():
                with error_context(f'task {task!r}'):
                    if self._common is not None:
                        pipeline.follow(self._common)
            self.model = (
                revert_sync_batchnorm(run.model).to(device or get_device()).eval()
            )
            self._one_pass = OnePass(self.model, self._sources)

    @torch.no_grad()
    def __call__(self, image: Image) -> dict[str, BaseDataElement]:
        """Return each task's data sample, as its toolbox's inferencer would.

        Args:
            image: A file, or an array as ``cv2.imread`` gives.
        """
        with (
            DefaultScope.overwrite_default_scope(self._scope),
            self._one_pass.one_image(),
            ExitStack() as stack,
        ):
            common = self._common and self._follow_main(self._common, image, stack)
            samples = {}
            for task, source in self._sources.items():
                pipeline = self._pipelines[task]
                batch = pipeline.pack(common or pipeline.transform(image))
                with self.model.serving(source):
                    (samples[task],) = self.model.task_models[task].test_step(batch)
        return samples

    def _follow_main(
        self, main: ImagePipeline, image: Image, stack: ExitStack
    ) -> Settings:
        """Run main's pipeline, and make the tasks pad alike until ``stack`` ends."""
        results = main.transform(image)
        inputs = self.model.origin.data_preprocessor(main.pack(results))['inputs']
        for task, pipeline in self._pipelines.items():
            preprocessor = self.model.task_models[task].data_preprocessor
            stack.enter_context(pipeline.padding_like(inputs, results, preprocessor))
        return results

    def draw(
        self, image: Image, samples: Mapping[str, BaseDataElement]
    ) -> dict[str, np.ndarray]:
        """Return each task's sample, drawn on ``image`` by its toolbox, in RGB."""
        pixels = next(iter(self._pipelines.values())).load(image)['img']
        rgb = np.atleast_3d(pixels)[..., ::-1].astype(np.uint8)
        rgb = np.broadcast_to(rgb, (*rgb.shape[:2], 3))
        return {t: self.painters[t].draw(rgb, one.cpu()) for t, one in samples.items()}

    @cached_property
    def painters(self) -> dict[str, Painter]:
        """What draws each task."""
        routes, painters = self.model.routes, {}
        for task, metainfo in self.metainfo.items():
            with error_context(f'task {task!r}'):
                cfg = plain_config(self._cfg, routes, task, {})
                painters[task] = Painter(cfg, routes.tasks[task].scope, metainfo)
        return painters


def _pipeline_of(run: TrainedRun, task: str) -> ImagePipeline:
    with error_context(f'task {task!r}'):
        loaders, _ = run.sets.settings_for(*run.choose(task, None))
        metainfo = run.meta_of(task).get('dataset_meta', {})
        scope = run.model.routes.tasks[task].scope
        return ImagePipeline(loaders['test_dataloader'], scope, metainfo)
