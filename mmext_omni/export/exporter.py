"""Writes one task of a run as a plain model, which needs only its toolbox."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from ..tasks.config import build_module, model_config, scope_of
from ..tasks.differences import (
    listed_differences,
    setting_differences,
    shape_differences,
)
from ..tasks.model import OmniModel
from ..utils.errors import ConfigError, error_context
from ..utils.files import replacing
from ..utils.settings import Settings
from .plain_config import plain_config
from .trained_run import TrainedRun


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
    files = out / 'config.py', out / 'model.pth'
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise ConfigError(f'{taken[0]} exists. Remove it, or choose another folder.')
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope') or 'mmengine'):
        run = TrainedRun(cfg, checkpoint)
        model, (task, source) = run.model, run.choose(task, source)
        run.load([task], meant)
        with model.serving(source):
            weights = copy.deepcopy(model.task_models[task].state_dict())
        with error_context(f'task {task!r}'):
            plain = _plain_model(model, run.entries, task)
            loaders, notes = run.sets.settings_for(task, source)
            config = plain_config(cfg, model.routes, task, dict(loaders, model=plain))
            meta = run.meta_of(task)
    out.mkdir(parents=True, exist_ok=True)
    with replacing(files[0]) as config_draft, replacing(files[1]) as model_draft:
        text = config.pretty_text
        config_draft.write_text(text, encoding='utf-8')
        torch.save(dict(meta=dict(meta, cfg=text), state_dict=weights), model_draft)
    if owner := model.statistics_of(source):
        notes.append(f'Its BatchNorm statistics are those of {owner!r}.')
    if imports := config.get('custom_imports'):
        notes.append(f'It still imports {", ".join(imports["imports"])}.')
    kind = 'EMA weights' if 'ema_state_dict' in run.stored else 'weights'
    return [f'Wrote {files[0]} and {files[1]}: the {kind} of task {task!r}.', *notes]


def _plain_model(model: OmniModel, entries: Settings, task: str) -> Settings:
    """Return a task's model config, with the main task's where it is ``like_main``."""
    entry, main_entry = entries[task], entries[model.routes.main]
    config = model_config(entry)
    if not (paths := model.ties.paths[task]):
        return config
    config.pop('pretrained', None)  # it named weights that the main task's replaced
    if task not in model.ties.like_main:
        return config
    for path in paths:
        *parents, name = path.split('.')
        parent = _dict_at(config, parents)
        main_module = _dict_at(main_entry, [*parents, name])
        if _dict_at(parent, [name]) and main_module:
            is_foreign = scope_of(main_entry) != scope_of(entry)
            parent[name] = dict(_scope_=scope_of(main_entry)) if is_foreign else {}
            parent[name].update(main_module)
    rebuilt = build_module(config, scope_of(entry))
    for path in paths:
        pair = rebuilt.get_submodule(path), model.task_models[task].get_submodule(path)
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
