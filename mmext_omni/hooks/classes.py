"""Keeps a run's classes, and fits its checkpoints to them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.runner import Runner

from ..checkpointing.shard_loading import read_checkpoint
from ..compat.modules import key_of
from ..compat.runner import (
    built_train_loop,
    checkpoint_to_load,
    given_dataloader,
    given_loop,
    runner_calling,
)
from ..errors import ConfigError, log
from ..evaluation.classes import STAGES, RunConfig
from ..labels.loading import carry_over, check_resumes
from ..labels.run import Access, RunClasses
from ..labels.stored import BY_TASK, IN_TRUE_ORDER, has_names, stored_metainfo
from ..labels.table import FILE_NAME
from ..settings import Settings, setting, type_name
from ..sources.routes import Routed, routes_of
from ..sources.training import entries_of_config
from ..toolboxes import names_in
from ..toolboxes.common.metainfo import metainfo_of
from ..toolboxes.common.models import rebuilds_train_loader, unwrapped
from .single import single_hook

_OMNI_TRAIN_LOOPS = ('OmniEpochTrainLoop', 'OmniIterTrainLoop')


def has_omni_training(runner: Runner) -> bool:
    """Return whether a Runner's train loop, built or not, is one of this package's."""
    return type_name(given_loop(runner, 'train')) in _OMNI_TRAIN_LOOPS


class ClassesHook(Hook):
    """Registered by the Omni loops and by ``OmniEvalHook``, once for a Runner.

    Attributes:
        has_met_loops: Whether the Runner's stock loops have been looked at.
        resized_sources: Those whose rows a resumed checkpoint may have counted otherwise.
    """

    # Before an EMA copies the weights that are being loaded.
    priority = 'HIGHEST'

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._classes: RunClasses | None = None
        self._is_reported = self.has_met_loops = False
        self.resized_sources: list[str] = []
        if isinstance(model := unwrapped(runner.model), Routed):
            model.adapt_own_files(self._adapt_own_file)

    @classmethod
    def of(cls, runner: Runner) -> ClassesHook:
        """Return that of ``runner``, which gets one if it has none."""
        return single_hook(runner, cls, partial(cls, runner))

    @property
    def classes(self) -> RunClasses:
        """The run's. Without training, they are read from its config."""
        if self._classes is None:
            self._classes = self._read_config()
        return self._classes

    @classes.setter
    def classes(self, classes: RunClasses) -> None:
        self._classes = classes

    def start_training(
        self, entries: Mapping[str, Any], choice: object, ready: Mapping[str, object]
    ) -> RunClasses:
        """Make the classes of a train loop. See ``RunConfig.open_classes``."""
        if setting(next(iter(entries.values())), 'labels') is not None:
            for hook in filter(rebuilds_train_loader, self._runner.hooks):
                raise ConfigError(
                    f'{type_name(hook)} builds a stock loader from train_dataloader, which '
                    "would fail on its labels. Rename main's classes in its files."
                )
        config, access = RunConfig.of(self._runner), Access(needed=list(entries))
        self._classes = config.open_classes(entries, choice, access, ready)
        return self._classes

    def _read_config(self) -> RunClasses:
        runner, config = self._runner, RunConfig.of(self._runner)
        access = Access(read_meta=cache(self._read_meta))
        loop, main = given_loop(runner, 'train'), given_dataloader(runner, 'train')
        if not has_omni_training(runner):
            main = getattr(built_train_loop(runner), 'dataloader', main)
            sources = {} if main is None else dict(main=main)
            return config.open_classes(sources, None, access, is_omni=False)
        entries = entries_of_config(loop, main, config.read_config)
        return config.open_classes(entries, loop.get('classes'), access)

    def _read_meta(self) -> Settings:
        path = checkpoint_to_load(self._runner)
        return (read_checkpoint(path).get('meta') or {}) if path else {}

    def report(self, runner: Runner) -> None:
        """Log the table of classes, and write all of it to a CSV file."""
        self._is_reported = True
        if not (table := self.classes.table()):
            return
        # A lone validation or test must not touch the file of the run that it scores.
        path = Path(
            runner.work_dir if built_train_loop(runner) else runner.log_dir, FILE_NAME
        )
        if runner.rank == 0:
            table.write(path)
        runner.logger.info(
            f'The classes, all of which are in {path}:\n{table.as_text()}'
        )

    def before_train(self, runner: Runner) -> None:
        if self._classes is not None and self._classes.training.is_omni:
            task, shown = routes_of(runner.model).main, runner.visualizer.dataset_meta
            metainfo = self._metainfo(task, runner.train_loop.datasets)
            if (
                metainfo
                and isinstance(shown, Mapping)
                and names_in(shown) != names_in(metainfo)
            ):
                runner.visualizer.dataset_meta = metainfo

    def before_val(self, runner: Runner) -> None:
        if not self._is_reported and self._classes is not None:
            self.report(runner)

    before_test = before_val

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        if self._classes is None or not self._classes.training.is_omni:
            return
        meta, datasets = checkpoint['meta'], runner.train_loop.datasets
        by_task = {
            task: self._metainfo(task, datasets)
            for task in self.classes.training.models
        }
        main = next(iter(by_task.values()))
        if main and names_in(main) != names_in(
            metainfo_of(runner.train_dataloader.dataset)
        ):
            meta['dataset_meta'] = main
        if isinstance(unwrapped(runner.model), Routed):
            meta[BY_TASK] = by_task
        meta[IN_TRUE_ORDER] = True

    def _metainfo(self, task: str, datasets: Mapping[str, object]) -> Settings | None:
        own = metainfo_of(
            datasets.get(routes_of(self._runner.model).lead(task, datasets) or '')
        )
        classes = self.classes.of_task(task)
        return (
            classes.describe(own or classes.main.metainfo) if classes else own or None
        )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        meta, state = checkpoint.get('meta'), checkpoint.get('state_dict')
        is_stock_training = built_train_loop(runner) and not has_omni_training(runner)
        if (
            is_stock_training
            or not isinstance(meta, Mapping)
            or not state
            or not has_names(meta)
        ):
            return
        is_resume = runner_calling(Runner.resume) is not None
        main, *others = self.classes.training.groups
        root = 'module.' if all(key.startswith('module.') for key in state) else ''
        for task in (main, *others):
            prefix = f'{root}tasks.{key_of(task)}.'
            is_there = task != main and any(key.startswith(prefix) for key in state)
            if is_resume:
                self._check_resumes(task, meta, is_main=task == main)
            elif task == main or is_there:
                self._carry_over(
                    task, state, prefix if is_there else root, meta, is_there
                )
            else:  # a plain checkpoint, whose keys go to this task unless main has them
                mains = {root + key for key in self._model_of(main).state_dict()}
                own = {root + key for key in self._model_of(task).state_dict()} - mains
                if part := {key: value for key, value in state.items() if key in own}:
                    self._carry_over(task, part, root, meta, by_task=False)
                    state.update(part)
        if is_resume and not meta.get(IN_TRUE_ORDER):
            self._meet_unmapped_run(checkpoint)

    def _adapt_own_file(self, task: str, checkpoint: dict[str, Any]) -> None:
        meta, state = checkpoint.get('meta'), checkpoint.get('state_dict')
        if isinstance(meta, Mapping) and state and has_names(meta):
            root = 'module.' if all(key.startswith('module.') for key in state) else ''
            self._carry_over(task, state, root, meta, by_task=False)

    def _carry_over(
        self,
        task: str,
        state: dict[str, Any],
        prefix: str,
        meta: Settings,
        by_task: bool,
    ) -> None:
        if not self.classes.follows_names(task) or not (
            classes := self.classes.of_task(task)
        ):
            return
        if metainfo := stored_metainfo(meta, task if by_task else None, classes.main):
            runner = self._runner
            scores = any(
                not isinstance(given_loop(runner, s), (Mapping, type(None)))
                for s in STAGES
            )
            trains = built_train_loop(runner) is not None or not scores
            carry_over(self._model_of(task), state, prefix, metainfo, classes, trains)

    def _check_resumes(self, task: str, meta: Settings, is_main: bool) -> None:
        if not self.classes.follows_names(task) or not (
            classes := self.classes.of_task(task)
        ):
            return
        if metainfo := stored_metainfo(meta, None if is_main else task, classes.main):
            several = len(self.classes.training.models) > 1
            check_resumes(metainfo, classes, task if several else None)

    def _meet_unmapped_run(self, checkpoint: Settings) -> None:
        """Say what changes for a run from before labels went by name unasked."""
        stored = (
            checkpoint.get('message_hub', {}).get('runtime_info', {}).get('omni/train')
        )
        for one in self.classes.class_maps if stored else ():
            entry = one.entry
            if entry.is_set or entry.name not in stored['sources']:
                continue
            if not one.is_as_stock:  # its filters now see other labels
                self.resized_sources.append(entry.name)
            if entry.labels is None and not one.keeps_numbers:
                line = (
                    f"train_cfg = dict(sources={{{entry.name!r}: dict(labels='own')}})"
                )
                if entry.is_main:
                    line = "train_dataloader = dict(labels='own')"
                log(
                    f'The checkpoint was trained on the numbers of {entry.title} as they '
                    "are, which are not the model's. From here on they go by name. To keep "
                    f'them as they were, merge this into the config: {line}'
                )

    def _model_of(self, task: str) -> Any:
        model = unwrapped(self._runner.model)
        if isinstance(model, BaseTTAModel):
            return model.module
        return model.model_of_task(task) if isinstance(model, Routed) else model
