"""Takes all evaluation out of a training config."""

from __future__ import annotations

from mmengine.config import Config

from ..sources.set_entries import set_entries
from ..sources.train_spec import TrainSpec
from ..utils.settings import get_setting, type_name


def disable_validation(cfg: Config) -> None:
    """Remove the validation loop, each ``OmniEvalHook``, and their sets' routes."""
    default_hooks = cfg.get('default_hooks') or {}
    custom_hooks = cfg.get('custom_hooks') or ()
    hooks = [*default_hooks.values(), *custom_hooks]
    if routes := get_setting(cfg.get('model'), 'routes'):
        removed = {
            *set_entries(cfg.get('val_cfg') or {}),
            *(get_setting(hook, 'name') for hook in hooks if _evaluates(hook)),
        } - {
            *TrainSpec.parse(cfg.train_cfg).source_names,
            *set_entries(cfg.get('test_cfg') or {}),
        }
        cfg.model.routes = {
            name: task for name, task in routes.items() if name not in removed
        }
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.default_hooks = {
        name: hook for name, hook in default_hooks.items() if not _evaluates(hook)
    }
    cfg.custom_hooks = [hook for hook in custom_hooks if not _evaluates(hook)]


def _evaluates(hook: object) -> bool:
    return type_name(hook) == 'OmniEvalHook'
