"""Writes one task of a run as a plain model, which needs only its toolbox."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from mmengine.utils import import_modules_from_strings

from ..checkpointing.config_changes import (
    changes_between,
    config_as_json,
    stored_config,
)
from ..compat.config import UNREADABLE, read_dump
from ..labels.checkpoints import LoadedCheckpoint
from ..labels.run import RunClasses
from ..labels.stored import BY_TASK, IN_TRUE_ORDER, has_names, stored_metainfo
from ..sources.config_files import read_beside, respell_like
from ..sources.routes import Routes, multi_task_class
from ..sources.train_spec import TrainSpec
from ..state.format import peek_state
from ..state.shards import read_checkpoint
from ..tasks.config import model_config, resolve_task_likes, scope_of
from ..tasks.inherited import without_inherited
from ..tasks.model import OmniModel
from ..tasks.starting_weights import State, weights_in
from ..tasks.tying import listed_differences, setting_differences, shape_differences
from ..utils.errors import CheckpointError, ConfigError, check_choice, error_context
from ..utils.files import replacing
from ..utils.settings import Settings
from .plain_config import plain_config
from .plain_sets import PlainSets


def export(
    cfg: Config,
    checkpoint: str,
    out: Path,
    task: str | None,
    source: str | None,
    meant: Collection[str] = (),
) -> list[str]:
    """Write ``config.py`` and ``model.pth`` into ``out``, and say what they hold.

    Args:
        cfg: The run's config.
        checkpoint: A path or a URL.
        out: The folder to write to.
        task: The task to export. By default that of ``source``, or else the main task.
        source: The source, or set, whose statistics and test data to take.
        meant: The dotted keys in which ``cfg`` may differ from the run's on purpose.
    """
    if multi_task_class(cfg.get('model')):
        cfg.model = without_inherited(cfg.model, cfg)
    files = out / 'config.py', out / 'model.pth'
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise ConfigError(f'{taken[0]} exists. Remove it, or choose another folder.')
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope') or 'mmengine'):
        model, entries = _build(cfg)
        stored = read_checkpoint(checkpoint)
        meta = stored.get('meta') or {}
        sets = PlainSets(cfg, model.routes, meta)
        task, source = _choose(model.routes, sets, task, source)
        weights = _weights_of(model, source, weights_in(stored), checkpoint)
        _check_same_model(stored, cfg, model.routes, meant)
        with error_context(f'task {task!r}'):
            plain = _plain_model(model, entries, task, source)
            loaders, notes = sets.settings_for(task, source)
            if has_names(meta):
                LoadedCheckpoint(stored, sets.classes, {}, False).check_fits(task)
            config = plain_config(cfg, model.routes, task, dict(loaders, model=plain))
            meta = _exported_meta(meta, task, task == model.routes.main, sets.classes)
    out.mkdir(parents=True, exist_ok=True)
    with replacing(files[0]) as config_draft, replacing(files[1]) as model_draft:
        text = config.pretty_text
        config_draft.write_text(text, encoding='utf-8')
        torch.save(dict(meta=dict(meta, cfg=text), state_dict=weights), model_draft)
    if owner := model.statistics_of(source):
        notes.append(f'Its BatchNorm statistics are those of {owner!r}.')
    if imports := config.get('custom_imports'):
        notes.append(f'It still imports {", ".join(imports["imports"])}.')
    kind = 'EMA weights' if 'ema_state_dict' in stored else 'weights'
    return [f'Wrote {files[0]} and {files[1]}: the {kind} of task {task!r}.', *notes]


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
            f'{listed_differences(found)}. Leave '
            "the config out, to take the checkpoint's own. To export with a change, "
            "give it in --cfg-options. Undo one in a task's own file."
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


def _choose(
    routes: Routes, sets: PlainSets, task: str | None, source: str | None
) -> tuple[str, str | None]:
    task = task or routes.task_of(source)
    check_choice('the task', task, routes.tasks)
    names = dict.fromkeys([*routes.sources, *sets.names, task])
    if source is None:
        trained_on = routes.main_source(task, routes.sources)
        return task, trained_on or routes.main_source(task, names)
    task_sources = [name for name in names if routes.task_of(name) == task]
    check_choice(f'the source of task {task!r}', source, task_sources)
    return task, source


def _weights_of(model: OmniModel, source: str | None, state: State, path: str) -> State:
    """Return the plain weights that serve ``source``, from a checkpoint's ``state``.

    ``state`` is its ``state_dict``, which is also where an EMA saves the average.
    """
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except CheckpointError:
        raise
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise CheckpointError(f'{path} is not of this config: {reason}') from error
    task_model = model.model_for(source)
    tensors = model.state_dict(keep_vars=True)
    needed = set(map(id, task_model.state_dict(keep_vars=True).values()))
    mismatches = [
        f'it lacks {key}' for key in missing if id(tensors.get(key)) in needed
    ]
    mismatches += [f'the model lacks {key}' for key in unexpected]
    if mismatches:
        raise CheckpointError(
            f'{path} is not of this config: {listed_differences(mismatches)}.'
        )
    with model.serving(source):
        return copy.deepcopy(task_model.state_dict())


def _plain_model(
    model: OmniModel, entries: Settings, task: str, source: str | None
) -> Settings:
    """Return a task's model config, with the main task's at the shared paths."""
    entry, main_entry = entries[task], entries[model.routes.main]
    config = model_config(entry)
    if not (paths := model.borrowed_by(task)):
        return config
    config.pop('pretrained', None)  # it named the weights of the replaced module
    for path in paths:
        *parents, name = path.split('.')
        parent = _dict_at(config, parents)
        main_module = _dict_at(main_entry, [*parents, name])
        if _dict_at(parent, [name]) and main_module:
            is_foreign = scope_of(main_entry) != scope_of(entry)
            parent[name] = dict(_scope_=scope_of(main_entry)) if is_foreign else {}
            parent[name].update(main_module)
    with DefaultScope.overwrite_default_scope(scope_of(entry)):
        rebuilt = MODELS.build(copy.deepcopy(config))
    for path in paths:
        pair = rebuilt.get_submodule(path), model.model_for(source).get_submodule(path)
        if differences := shape_differences(*pair) or setting_differences(*pair):
            raise ConfigError(
                f"it ran on the main task's {path}, which has no config of its own to "
                f'copy, and differs: {listed_differences(differences)}. '
                'Configure both alike.'
            )
    return config


def _dict_at(config: object, keys: list[str]) -> Any:
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config if isinstance(config, dict) else None


def _exported_meta(
    stored: Settings, task: str, is_main: bool, classes: RunClasses
) -> dict[str, Any]:
    """Return the exported ``meta``, which names the classes in their true order."""
    meta = {key: stored[key] for key in ('epoch', 'iter', 'seed') if key in stored}
    metainfo = (
        stored.get('dataset_meta') if is_main else stored.get(BY_TASK, {}).get(task)
    )
    if stored.get(IN_TRUE_ORDER):
        meta[IN_TRUE_ORDER] = True
    elif has_names(stored):
        class_list = classes.of_task(task)
        main = class_list.main if class_list else None
        metainfo = stored_metainfo(stored, None if is_main else task, main) or metainfo
    return dict(meta, dataset_meta=dict(metainfo)) if metainfo else meta
