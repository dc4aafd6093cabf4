"""Describes the entries of a config, and its model, as ``labels/`` needs them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.model import BaseTTAModel
from mmengine.runner import Runner

from ..errors import blame
from ..labels.entry import Entry
from ..labels.model import TaskModel
from ..settings import Settings, setting, type_name
from ..toolboxes.common.models import unwrapped
from .like import LIKE, written_keys
from .parse import is_dataloader_dict
from .routes import Routes, routes_of

_FROM_LIKE = ('chose_classes', 'copied_names', 'copied_type', 'zero_is_unclear')


def describe_labels(settings: Settings, dataset: object, **facts: Any) -> Entry:
    """Return what the ``settings`` of a source or a set say of its labels."""
    if LIKE in settings:
        facts.update({k: v for k, v in settings[LIKE].items() if k in _FROM_LIKE})
    else:
        facts.update(chose_classes='classes' in written_keys(settings))
    facts['scope'] = settings.get('_scope_') or facts.get('scope')
    facts.update(labels=settings.get('labels'), compete=settings.get('compete'))
    return Entry(dataset=dataset, **facts)


def describe_sources(
    entries: Mapping[str, Any],
    routes: Routes,
    ready: Mapping[str, object],
    voids: tuple[int, ...],
) -> list[Entry]:
    """Describe the training sources.

    Args:
        entries: Dataloader dicts or ready loaders by name, main first.
        routes: The model's.
        ready: The datasets of the ready loaders that have been made.
        voids: The ``ignore_index`` of main's metrics.
    """
    described: list[Entry] = []
    for name, entry in entries.items():
        task, is_dict = routes.task_of(name), is_dataloader_dict(entry)
        is_call = isinstance(entry, Mapping) and not is_dict
        with blame(title := f'source {name!r}'):
            described.append(
                describe_labels(
                    entry if is_dict else {},
                    ready.get(name, None if is_call else setting(entry, 'dataset')),
                    name=name,
                    title=title,
                    task=task,
                    is_main=not described,
                    is_lead=name == routes.lead(task, entries),
                    is_ready=not is_dict,
                    voids=voids if task == routes.main else (),
                )
            )
    return described


def task_models(
    routes: Routes, plain_model: object = None, preprocessor: object = None
) -> dict[str, TaskModel]:
    """Return each task's model.

    Args:
        routes: The model's.
        plain_model: The config or the module, if it has no tasks.
        preprocessor: The ``data_preprocessor`` that the config has beside that.
    """
    if isinstance(plain_model, Mapping) and preprocessor is not None:
        plain_model = {'data_preprocessor': preprocessor, **plain_model}
    return {
        name: TaskModel(
            plain_model if task.model is None else task.model,
            () if name == routes.main else ('tasks', name),
        )
        for name, task in routes.tasks.items()
    }


def task_models_of(runner: Runner) -> dict[str, TaskModel]:
    """Return the models of a Runner's tasks: their configs, where it has those."""
    model, cfg = unwrapped(runner.model), runner.cfg.get('model')
    if isinstance(model, BaseTTAModel):
        model, cfg = model.module, setting(cfg, 'module')
    if (
        type_name(cfg) == 'OmniModel'
    ):  # if it is under TTA, its tasks are not told apart
        cfg = {}
    plain_model, routes = model if cfg is None else cfg, routes_of(runner.model)
    return task_models(routes, plain_model, runner.cfg.get('data_preprocessor'))
