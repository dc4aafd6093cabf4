"""``TrainedRun``: a run's model with a checkpoint's weights, outside of a Runner."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS
from mmengine.utils import import_modules_from_strings

from ..checkpointing.config_changes import (
    changes_between,
    config_as_json,
    stored_config,
)
from ..compat.config import UNREADABLE, read_dump
from ..labels.checkpoints import LoadedCheckpoint
from ..labels.stored import BY_TASK, IN_TRUE_ORDER, has_names, stored_metainfo
from ..sources.config_files import read_beside, respell_like
from ..sources.routes import Routes, multi_task_class
from ..sources.train_spec import TrainSpec
from ..state.format import peek_state
from ..state.shards import read_checkpoint
from ..tasks.config import resolve_task_likes
from ..tasks.differences import listed_differences
from ..tasks.inherited import without_inherited
from ..tasks.model import OmniModel
from ..tasks.starting_weights import weights_in
from ..utils.errors import CheckpointError, ConfigError, check_choice, error_context
from ..utils.settings import Settings
from .plain_sets import PlainSets


class TrainedRun:
    """Builds a run's model, and reads a checkpoint. Use it in the config's scope.

    Args:
        cfg: The run's config.
        checkpoint: A path or a URL.

    Attributes:
        model: The model. A plain one is the only task of an ``OmniModel``.
        entries: Each task's full config.
        sets: The run's validation and test sets.
        stored: The checkpoint.
    """

    def __init__(self, cfg: Config, checkpoint: str) -> None:
        if multi_task_class(cfg.get('model')):
            cfg.model = without_inherited(cfg.model, cfg)
        self._cfg, self._path = cfg, checkpoint
        self.model, self.entries = _build(cfg)
        self.stored = read_checkpoint(checkpoint)
        self.meta = self.stored.get('meta') or {}
        self.sets = PlainSets(cfg, self.model.routes, self.meta)

    def choose(self, task: str | None, source: str | None) -> tuple[str, str | None]:
        """Return a task and its source or set, with a default for what is ``None``."""
        routes = self.model.routes
        task = task or routes.task_of(source)
        check_choice('the task', task, routes.tasks)
        names = dict.fromkeys([*routes.sources, *self.sets.names, task])
        if source is None:
            trained_on = routes.main_source(task, routes.sources)
            return task, trained_on or routes.main_source(task, names)
        task_sources = [name for name in names if routes.task_of(name) == task]
        check_choice(f'the source of task {task!r}', source, task_sources)
        return task, source

    def load(self, tasks: Collection[str], meant: Collection[str]) -> None:
        """Load the weights, and refuse them unless they are those of ``tasks``.

        They are the checkpoint's ``state_dict``, where an EMA saves its average too.

        Args:
            tasks: The tasks that are needed.
            meant: The dotted keys in which the config may differ from the run's.
        """
        model, problem = self.model, f'{self._path} is not of this config'
        try:
            missing, unexpected = model.load_state_dict(weights_in(self.stored), False)
        except CheckpointError:
            raise
        except RuntimeError as error:
            reason = str(error).splitlines()[1].strip()
            raise CheckpointError(f'{problem}: {reason}') from error
        tensors = model.state_dict(keep_vars=True)
        states = (model.task_models[task].state_dict(keep_vars=True) for task in tasks)
        needed = {id(tensor) for state in states for tensor in state.values()}
        mismatches = [f'it lacks {k}' for k in missing if id(tensors.get(k)) in needed]
        mismatches += [f'the model lacks {key}' for key in unexpected]
        if mismatches:
            raise CheckpointError(f'{problem}: {listed_differences(mismatches)}.')
        _check_same_model(self.stored, self._cfg, model.routes, meant)
        for task in tasks if has_names(self.meta) else ():
            with error_context(f'task {task!r}'):
                LoadedCheckpoint(self.stored, self.sets.classes, {}, False).check_fits(
                    task
                )

    def meta_of(self, task: str) -> dict[str, Any]:
        """Return one task's ``meta``, which names the classes in their true order."""
        stored, is_main = self.meta, task == self.model.routes.main
        meta = {key: stored[key] for key in ('epoch', 'iter', 'seed') if key in stored}
        metainfo = (
            stored.get('dataset_meta') if is_main else stored.get(BY_TASK, {}).get(task)
        )
        if stored.get(IN_TRUE_ORDER):
            meta[IN_TRUE_ORDER] = True
        elif has_names(stored):
            class_list = self.sets.classes.of_task(task)
            main = class_list.main if class_list else None
            metainfo = (
                stored_metainfo(stored, None if is_main else task, main) or metainfo
            )
        return dict(meta, dataset_meta=dict(metainfo)) if metainfo else meta


def config_in(checkpoint: str, folder: Path) -> Config:
    """Return the config in a checkpoint, and run its ``custom_imports``.

    The configs that tasks name in ``like`` go to ``folder``, as the run read them.
    """
    stored = read_checkpoint(checkpoint)
    cfg = _from_dump((stored.get('meta') or {}).get('cfg'))
    files = peek_state(stored, 'config').get('files', {})
    for number, (name, text) in enumerate(files.items()):
        file = _from_dump(text)
        if file.get('model'):
            path = str(folder / f'task_{number}.py')
            file.dump(path)
            respell_like(dict(cfg), name, path)
    if not cfg.get('model'):
        raise CheckpointError(
            f"{checkpoint} holds no config. Name the run's config file before it."
        )
    import_modules_from_strings(**cfg.get('custom_imports', dict(imports=[])))
    return cfg


def _from_dump(text: object) -> Config:
    return Config({k: v for k, v in read_dump(text).items() if v is not UNREADABLE})


def _check_same_model(
    stored: Settings, cfg: Config, routes: Routes, meant: Collection[str]
) -> None:
    task_prefixes = (f'model.tasks.{task}.' for task in cfg.model.get('tasks') or ())
    meant = [
        *meant,
        *(
            key.replace('model.', prefix, 1)
            for prefix in task_prefixes
            for key in meant
        ),
    ]
    changes = changes_between(stored_config(stored), config_as_json(cfg, routes))
    if 'task_files' in stored_config(stored):  # compare their contents, not their names
        meant += [
            f'model.tasks.{name}.like' for name, t in routes.tasks.items() if t.file
        ]
    found = [str(c) for c in changes if c.alters_model and not c.is_under(*meant)]
    if found:
        raise CheckpointError(
            'the checkpoint was trained with another model: '
            f'{listed_differences(found)}. Give the config that the run wrote into its '
            "work dir, or give omni-export none, to take the checkpoint's own. To run "
            "with a change, give it in --cfg-options. Undo one in a task's own file."
        )


def _build(cfg: Config) -> tuple[OmniModel, Settings]:
    if not (settings := cfg.get('model')):
        raise ConfigError(f'{cfg.filename} has no model. Is it a complete config?')
    if not multi_task_class(settings):
        settings = dict(type=OmniModel, tasks=dict(main=settings))
    read = partial(read_beside, cfg)
    settings = resolve_task_likes(settings, read, cfg.get('data_preprocessor'))
    model = MODELS.build(dict(settings))
    if cfg.get('train_cfg'):
        model.routes = replace(
            model.routes, sources=TrainSpec.parse(cfg.train_cfg).source_names
        )
    return model, settings['tasks']
