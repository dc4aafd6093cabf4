"""Reads the entries of evaluation sets, each with a dataloader and an evaluator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from mmengine.config import Config

from ..compat.config import merged
from ..utils.errors import ConfigError, check_keys
from ..utils.settings import Settings, get_setting, keys_in, without_directives
from .annotations import retarget_evaluator
from .like import LikeResolver, as_dict, loader_of, merge_loaders
from .like_datasets import FILE_SPECIFIC_KEYS
from .names import name_entries
from .parse import is_dataloader_dict

RESERVED_NAMES = dict(
    mean='the mean over all sets has it', raw='the raw weights have it'
)
STAGES = ('val', 'test')


def set_entries(loop_cfg: Settings) -> dict[str, Any]:
    """Return the ``sources`` of a ``val_cfg`` or ``test_cfg``, by name, in order."""
    return name_entries(
        loop_cfg.get('sources'), RESERVED_NAMES, loop_cfg.get('source_order')
    )


def with_label_keys(entry: Settings) -> dict[str, Any]:
    """Move ``labels`` and the like up from a dataloader, where main has them."""
    loader = entry.get('dataloader')
    if not isinstance(loader, Mapping) or not is_dataloader_dict(loader):
        return dict(entry)
    moved = {key: loader[key] for key in FILE_SPECIFIC_KEYS if key in loader}
    rest = {key: value for key, value in loader.items() if key not in moved}
    return {**moved, **entry, 'dataloader': rest}


class SetLikeResolver(LikeResolver):
    """Resolves ``like`` among evaluation sets.

    Args:
        main: The stock set's ``dataloader`` and ``evaluator``.
        others: The entries that ``like`` may name.
        read: Loads a config file by the name that ``like`` gives.
        stage: ``'val'`` or ``'test'``: what ``like`` takes from a config file.
    """

    def __init__(
        self,
        main: Settings,
        others: Settings,
        read: Callable[[str], Config],
        stage: str,
    ) -> None:
        named = {name: entry for name, entry in others.items() if name != 'main'}
        super().__init__({'main': main, **named}, read)
        self._stage = stage

    def complete(self, entry: object) -> Settings:
        """Check the keys of a set's entry, and return it in full."""
        if not isinstance(entry, Mapping) or not entry.keys() & {'like', 'dataloader'}:
            raise ConfigError(
                "give dict(dataloader=..., evaluator=...), or dict(like='main', "
                f'dataloader=...), not {entry!r}.'
            )
        keys = 'like', 'dataloader', 'evaluator', *FILE_SPECIFIC_KEYS
        check_keys('key', without_directives(entry), keys)
        return self.resolve(with_label_keys(entry))

    def _from_file(self, cfg: Config) -> Settings:
        evaluator = cfg.get(f'{self._stage}_evaluator')
        entry = dict(dataloader=loader_of(cfg, self._stage), evaluator=evaluator)
        return with_label_keys(entry)

    def _to_copy(self, entry: Any) -> Settings:
        if get_setting(entry, 'dataloader') is None:
            raise ConfigError('like names a set that has no dataloader to copy.')
        return with_label_keys(entry)

    def _dataset_of(self, entry: Settings) -> object:
        loader = entry.get('dataloader')
        if (
            not isinstance(loader, Mapping)
            or loader.get('_delete_')
            or 'type' in loader
        ):
            # Nothing of the original's dataset is in it.
            return None if loader is None else {'_delete_': True}
        return loader.get('dataset')

    def _with_dataset(self, entry: Settings, dataset: object) -> dict[str, Any]:
        if not is_dataloader_dict(entry['dataloader']):
            return dict(entry)
        return {**entry, 'dataloader': {**entry['dataloader'], 'dataset': dataset}}

    def _merge(self, changes: Settings, base: Settings) -> dict[str, Any]:
        result = {**base, **changes}
        loader = changes.get('dataloader', {})
        if is_dataloader_dict(loader) and not loader.get('_delete_'):
            result['dataloader'] = merge_loaders(loader, as_dict(base['dataloader']))
        evaluator = base.get('evaluator')
        overrides = changes.get('evaluator') or {}
        if evaluator is None or not isinstance(overrides, Mapping):
            return result
        if not overrides.get('_delete_'):
            old = get_setting(base['dataloader'], 'dataset')
            new = get_setting(result['dataloader'], 'dataset')
            evaluator = retarget_evaluator(evaluator, old, new, keys_in(overrides))
        if overrides:
            pair = merged(dict(evaluator=overrides), dict(evaluator=evaluator))
            evaluator = pair['evaluator']
        return dict(result, evaluator=evaluator)


def title_of(name: str | None) -> str:
    """Return the words by which messages refer to a set."""
    return 'the main evaluation set' if name is None else f'evaluation set {name!r}'
