"""Resolves ``like``: an entry that starts as a copy of another, or of a file's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from mmengine.config import Config

from ..compat.config import dataset_class, merged
from ..compat.dataloader import WORKER_KEYS
from ..toolboxes.common.datasets import with_wrapped_datasets, wrapped_datasets
from ..utils.errors import ConfigError, check_keys, error_context
from ..utils.settings import Settings, type_name, without_directives
from .config_files import is_config_file
from .like_datasets import FILE_SPECIFIC_KEYS, CopiedDataset, check_files_follow

#: The key of a copy's note. The note holds what the copy is ``like``, the keys that it
#: or the entries between it and main ``wrote``, and ``CopiedDataset.facts``.
LIKE = '_like_'
_NESTED = ('dataloader', 'dataset', 'datasets', 'metainfo')


class LikeResolver:
    """Resolves ``like`` among training sources. Subclasses do so for sets and tasks.

    Args:
        entries: The entries that ``like`` may name, with main first.
        read_config: Loads a config file by the name that ``like`` gives.
    """

    def __init__(
        self, entries: Mapping[str, Any], read_config: Callable[[str], Config]
    ) -> None:
        self._entries = entries
        self._read_config = read_config

    def resolve(self, entry: Any, asking: tuple[str, ...] = ()) -> Any:
        """Return ``entry`` in full, merged over the entry that it is ``like``.

        ``asking`` names the entries that are waiting for this one, to detect a cycle.
        """
        if not isinstance(entry, Mapping) or not self._is_copy(entry):
            return entry
        changes = {key: value for key, value in entry.items() if key != 'like'}
        changes.pop('_delete_', None)  # which only a config file's base could mean
        name = entry['like']
        base = dict(self._find(name, asking))
        # Each is a whole, whether it is a word or a dict.
        for key in FILE_SPECIFIC_KEYS:
            if key in changes:
                base.pop(key, None)
        earlier = base.get(LIKE, {})
        wrote = {
            *written_keys(changes),
            *(k for k in earlier.get('wrote', ()) if k != 'pipeline'),
        }
        note = dict(like=name, wrote=sorted(wrote))
        result = self._merge(changes, base)
        if (dataset := self._dataset_of(base)) is not None:
            copy = CopiedDataset(
                dataset, self._dataset_of(changes), self._dataset_of(result)
            )
            base = self._with_dataset(base, copy.worth_copying(changes.get('labels')))
            if copy.has_other_files:
                for key in FILE_SPECIFIC_KEYS:
                    base.pop(key, None)
            result = self._merge(changes, base)
            note.update(copy.facts(earlier, 'classes' in wrote, changes.get('labels')))
        return {**result, LIKE: note}

    def _find(self, name: object, asking: tuple[str, ...]) -> Settings:
        """Return the entry, or the config file's entry, that ``like=name`` means."""
        if isinstance(name, str) and name not in self._entries and is_config_file(name):
            with error_context(f'like={name!r}'):
                cfg = self._read_config(name)
                scope = cfg.get('default_scope') or 'mmengine'
                copy = {'_scope_': scope, **self._from_file(cfg)}
                return _with_own_classes(copy, is_config=True)
        main = next(iter(self._entries))
        name = main if name == 'main' and name not in self._entries else str(name)
        with error_context('like names neither an entry nor a config file'):
            check_keys('name', [name], list(self._entries))
        if name in asking:
            circle = ' -> '.join(map(repr, [*asking, name]))
            raise ConfigError(f"like goes round: {circle}. Start one from 'main'.")
        entry = self._to_copy(self.resolve(self._entries[name], (*asking, name)))
        if name == main:
            return {**entry, LIKE: dict(chose_classes=True)}
        return _with_own_classes(entry, is_config=False)

    def _is_copy(self, entry: Settings) -> bool:
        return 'like' in entry and 'type' not in entry  # `type` calls a function

    def _from_file(self, cfg: Config) -> Settings:
        return self._to_copy(loader_of(cfg, 'train'))

    def _to_copy(self, entry: object) -> Settings:
        return {k: v for k, v in as_dict(entry).items() if k not in WORKER_KEYS}

    def _merge(self, changes: Settings, base: Settings) -> dict[str, Any]:
        return merge_loaders(changes, base)

    def _dataset_of(self, entry: Settings) -> object:
        return entry.get('dataset')

    def _with_dataset(self, entry: Settings, dataset: object) -> dict[str, Any]:
        return {**entry, 'dataset': dataset}


def written_keys(entry: object) -> set[str]:
    """Return the keys of an entry, its loader, its datasets and their metainfo."""
    if isinstance(entry, Mapping):
        return {*entry, *written_keys([entry.get(key) for key in _NESTED])}
    parts = entry if isinstance(entry, (list, tuple)) else ()
    return {key for part in parts for key in written_keys(part)}


def _with_own_classes(entry: Settings, is_config: bool) -> Settings:
    """Mark an entry's ``classes`` as set by the user, so that copies keep them."""
    wrote = written_keys(entry) & {'classes'}
    return {LIKE: dict(wrote=wrote, chose_classes=is_config or bool(wrote)), **entry}


def loader_of(cfg: Config, stage: str) -> Settings:
    """Return a config file's dataloader dict, with mmengine's defaults filled in.

    Otherwise the dict would inherit those keys from main.
    """
    key = f'{stage}_dataloader'
    if not cfg.get(key):
        raise ConfigError(f'it has no {key} to copy. Name a config that has.')
    return {'batch_size': 1, 'collate_fn': dict(type='pseudo_collate'), **cfg[key]}


def as_dict(loader: object) -> Settings:
    """Return ``loader``, or refuse to copy it if it is not a dataloader dict."""
    if not isinstance(loader, Mapping) or 'type' in loader:
        raise ConfigError(
            'like can only copy a dataloader dict, and names a ready loader. Write '
            'this entry out in full.'
        )
    return loader


def merge_loaders(changes: Settings, base: Settings) -> dict[str, Any]:
    """Merge the dataloader dict ``changes`` over ``base``."""
    result = merged({key: changes[key] for key in changes if key != 'dataset'}, base)
    if 'dataset' in changes:
        result['dataset'] = _merge_datasets(changes['dataset'], base.get('dataset'))
    return result


def _merge_datasets(changes: Any, base: Any) -> Any:
    if not isinstance(changes, Mapping):
        return changes
    if base is None or changes.get('_delete_'):
        return {key: value for key, value in changes.items() if key != '_delete_'}
    if not isinstance(base, Mapping):
        raise ConfigError(
            f'like cannot change a {type_name(base)} that is already built. Give the '
            'whole dataset, with _delete_=True.'
        )
    parts = wrapped_datasets(base)
    if len(parts) == 1 and 'dataset' in changes and 'dataset' in base:  # spelled out
        outer = merged({key: changes[key] for key in changes if key != 'dataset'}, base)
        return with_wrapped_datasets(
            outer, [_merge_datasets(changes['dataset'], parts[0])]
        )
    if not parts or 'datasets' in changes:
        check_files_follow(changes, base)
        return merged(changes, base)

    taken = _keys_of_wrapper(base, changes)
    inner = {key: value for key, value in changes.items() if key not in taken}
    outer = merged({key: changes[key] for key in changes if key in taken}, base)
    if len(parts) > 1 and inner:
        arguments = ', '.join(f'{key}={value!r}' for key, value in inner.items())
        example = f'dict(type=..., {arguments})'
        raise ConfigError(
            f'{type_name(base)} holds {len(parts)} datasets, so like cannot tell which '
            f'takes {", ".join(inner)}. Write dataset=dict(datasets=[{example}, ...]) '
            'with each in full, or dataset=dict(_delete_=True, type=..., ...) for just '
            'one.'
        )
    return with_wrapped_datasets(
        outer, [_merge_datasets(inner, part) for part in parts]
    )


def _keys_of_wrapper(wrapper: Settings, changes: Settings) -> set[str]:
    """Return the keys that belong to a dataset wrapper, and not to what it wraps."""
    kind = dataset_class(wrapper)
    keys = {
        *without_directives(wrapper),
        *(inspect.signature(kind).parameters if kind else ()),
    }
    return keys if type_name(changes) == type_name(wrapper) else keys - {'type'}
