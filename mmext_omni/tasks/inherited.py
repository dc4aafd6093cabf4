"""Takes out of an ``OmniModel``'s config the keys that a ``_base_`` has left there.

Without ``_delete_=True``, mmengine merges that config into the base's plain model.
The plain model's keys would then pass for changes to the main task, and undo the
user's changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from ..checkpointing.config_changes import as_json_values
from ..compat.config import base_configs, has_lazy_imports
from ..utils.errors import ConfigError
from ..utils.settings import Settings, get_setting, type_name, without_directives
from .config import OMNI_MODEL_KEYS, main_task_name


def without_inherited(model: Settings, cfg: Config) -> dict[str, Any]:
    """Return the settings of ``cfg``'s model with only what differs from the base's."""
    if not without_directives(model).keys() - {*OMNI_MODEL_KEYS, 'data_preprocessor'}:
        return dict(model)
    if has_lazy_imports(cfg):
        _refuse_restated_types(model)
    models = (base.get('model') for base in base_configs(cfg))
    plain: Settings = next((m for m in models if m and type_name(m) != 'OmniModel'), {})
    inherited = {
        k: v for k, v in without_directives(plain).items() if k not in OMNI_MODEL_KEYS
    }
    if not inherited.keys() <= model.keys():  # so it has `_delete_`
        return dict(model)
    main = _main_task(model)
    if not (get_setting(main, 'data_preprocessor') or get_setting(main, 'like')):
        inherited.pop('data_preprocessor', None)  # the main task needs it
    return _difference(model, inherited)


def _refuse_restated_types(model: Settings) -> None:
    """Refuse a key that restates the type of a part of the main task, and differs.

    A lazy-import config does not tell its bases, so inherited keys cannot be found. But
    a deliberate change does not restate a type.
    """
    main = _main_task(model)
    for key, value in without_directives(model).items():
        in_main = get_setting(main, key)
        is_restated = get_setting(value, 'type') and type_name(value) == type_name(
            in_main
        )
        if is_restated and as_json_values(value) != as_json_values(in_main):
            raise ConfigError(
                f"model.{key} would override the main task's {key}. If model.update "
                'has left it there, assign a new model instead: '
                'model = dict(type=OmniModel, ...). '
                'If it is meant, write it in the main task.'
            )


def _main_task(model: Settings) -> object:
    tasks = model.get('tasks')
    tasks = without_directives(tasks) if isinstance(tasks, Mapping) else {}
    return tasks.get(main_task_name(tasks, model.get('main_task')))


def _difference(settings: Settings, base: Settings) -> dict[str, Any]:
    result = {}
    for key, value in settings.items():
        if key not in base:
            result[key] = value
        elif as_json_values(value) != as_json_values(base[key]):
            if isinstance(value, Mapping) and isinstance(base[key], Mapping):
                result[key] = _difference(without_directives(value), base[key])
            else:
                result[key] = value
    return result
