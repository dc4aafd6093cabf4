"""Keeps a run's classes, and fits its checkpoints to them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from mmengine.model import BaseTTAModel
from mmengine.runner import BaseLoop, Runner

from ..compat.modules import unwrapped
from ..compat.runner import (
    built_train_loop,
    checkpoint_to_load,
    given_dataloader,
    given_loop,
    runner_calling,
)
from ..extension import MultiTaskModel, RunnerHook, has_omni_training
from ..sources.set_entries import STAGES
from ..sources.train_sources import DatasetBuilder
from ..sources.train_spec import TrainSpec
from ..state.format import peek_state
from ..state.shards import read_checkpoint
from ..toolboxes.common.keypoints import names_in
from ..toolboxes.common.metainfo import metainfo_of
from ..utils.errors import log
from ..utils.settings import Settings
from .checkpoints import LoadedCheckpoint, describe_tasks, store_names
from .config import RunConfig
from .run import RunClasses
from .stored import IN_TRUE_ORDER, has_names
from .table import CLASSES_FILE
from .training import LoadPolicy


class ClassesHook(RunnerHook):
    """Holds the classes of a run, saves their names, and fits loaded weights to them.

    It runs first, before an EMA copies the weights that are being loaded.

    Attributes:
        has_checked_loops: Whether the Runner's stock loops have been checked yet.
        resized_sources: The sources whose row count may differ from that of the run
            that is being resumed.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._classes: RunClasses | None = None
        self._is_reported = self.has_checked_loops = False
        self.resized_sources: list[str] = []

    @property
    def classes(self) -> RunClasses:
        """The run's classes. Without training, they are read from the config."""
        if self._classes is None:
            self._classes = self._read_config()
        return self._classes

    @classes.setter
    def classes(self, classes: RunClasses) -> None:
        self._classes = classes

    def start_training(
        self, entries: Mapping[str, Any], choice: object, ready: Mapping[str, object]
    ) -> DatasetBuilder:
        """Choose the classes of a train loop, and return the builder of its datasets.

        The arguments are those of ``RunConfig.open_classes``.
        """
        config = RunConfig.of(self.runner)
        policy = LoadPolicy(needed=list(entries))
        self._classes = config.open_classes(entries, choice, policy, ready)
        return self._classes.build_source

    def _read_config(self) -> RunClasses:
        runner, config = self.runner, RunConfig.of(self.runner)
        policy = LoadPolicy(read_meta=cache(self._read_meta))
        loop, main = given_loop(runner, 'train'), given_dataloader(runner, 'train')
        if not has_omni_training(runner):
            main = getattr(built_train_loop(runner), 'dataloader', main)
            sources = {} if main is None else dict(main=main)
            return config.open_classes(sources, None, policy, is_omni=False)
        spec = TrainSpec.parse(loop)
        return config.open_classes(
            spec.entries(main, config.read_config), spec.classes, policy
        )

    def _read_meta(self) -> Settings:
        path = checkpoint_to_load(self.runner)
        return (read_checkpoint(path).get('meta') or {}) if path else {}

    def report(self, runner: Runner) -> None:
        """Log the table of classes, and write all of it to a CSV file."""
        self._is_reported = True
        table = self.classes.table()
        if not table:
            return
        # A lone validation or test must not touch the file of the run that it scores.
        path = Path(
            runner.work_dir if built_train_loop(runner) else runner.log_dir,
            CLASSES_FILE,
        )
        if runner.rank == 0:
            table.write(path)
        runner.logger.info(
            f'The classes, all of which are in {path}:\n{table.as_text()}'
        )

    def before_train(self, runner: Runner) -> None:
        if not self._trains_by_name:
            return
        metainfo, *_ = describe_tasks(self.classes, runner.train_loop.datasets).values()
        shown = runner.visualizer.dataset_meta
        if not metainfo or not isinstance(shown, Mapping):
            return
        if names_in(shown) != names_in(metainfo):
            runner.visualizer.dataset_meta = metainfo

    @property
    def _trains_by_name(self) -> bool:
        return bool(built_train_loop(self.runner)) and has_omni_training(self.runner)

    def before_val(self, runner: Runner) -> None:
        if not self._is_reported and self._classes is not None:
            self.report(runner)

    before_test = before_val

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        if self._trains_by_name:
            by_task = describe_tasks(self.classes, runner.train_loop.datasets)
            has_tasks = isinstance(unwrapped(runner.model), MultiTaskModel)
            store_names(checkpoint['meta'], by_task, has_tasks)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        loaded = self._open(checkpoint)
        if loaded is None:
            return
        if runner_calling(Runner.resume) is None:
            loaded.carry_over()
            return
        loaded.check_resumes()
        if not checkpoint['meta'].get(IN_TRUE_ORDER):
            self._note_unmapped_run(checkpoint)
        elif self._trains_by_name:
            # The Runner goes on to compare the stored classes with those of main's
            # dataset, which keeps its own if its samples are renumbered as they load.
            own = metainfo_of(runner.train_dataloader.dataset)
            if own and names_in(own) != names_in(
                checkpoint['meta'].get('dataset_meta') or {}
            ):
                checkpoint['meta']['dataset_meta'] = own

    def fit_task_checkpoint(self, task: str, checkpoint: dict[str, Any]) -> None:
        """Fit the checkpoint that one task starts from to that task's classes."""
        if loaded := self._open(checkpoint):
            loaded.carry_over_to(task)

    def _open(self, checkpoint: dict[str, Any]) -> LoadedCheckpoint | None:
        """Wrap a checkpoint so that it can be fitted to the run's classes.

        Return ``None`` if it names no classes, or if a stock loop is to train on it.
        """
        runner, meta = self.runner, checkpoint.get('meta')
        is_named = isinstance(meta, Mapping) and has_names(meta)
        is_for_stock = built_train_loop(runner) and not has_omni_training(runner)
        if is_for_stock or not is_named or not checkpoint.get('state_dict'):
            return None
        model = unwrapped(runner.model)
        model = model.module if isinstance(model, BaseTTAModel) else model
        models = (
            model.task_models if isinstance(model, MultiTaskModel) else dict(main=model)
        )
        scores = any(
            isinstance(given_loop(runner, stage), BaseLoop) for stage in STAGES
        )
        trains = self._trains_by_name or not scores
        return LoadedCheckpoint(checkpoint, self.classes, models, trains)

    def _note_unmapped_run(self, checkpoint: Settings) -> None:
        """Log what changes when a run of an earlier release is resumed.

        Those releases mapped labels only if asked.
        """
        trained = peek_state(checkpoint, 'train').get('sources', ())
        for class_map in self.classes.class_maps:
            entry = class_map.entry
            if entry.is_set or entry.name not in trained:
                continue
            if not class_map.is_as_stock:  # its filters may now see other labels
                self.resized_sources.append(entry.name)
            if entry.labels is None and not class_map.keeps_numbers:
                line = (
                    f"train_cfg = dict(sources={{{entry.name!r}: dict(labels='own')}})"
                )
                if entry.is_main:
                    line = "train_dataloader = dict(labels='own')"
                log(
                    f'The checkpoint was trained on the numbers of {entry.title} as '
                    "they are, which are not the model's. From here on they go by "
                    'name. To keep them as they were, merge this into the config: '
                    f'{line}'
                )
