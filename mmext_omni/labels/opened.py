"""Builds an entry's dataset as far as it takes to know the names of its labels."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS, DefaultScope

from ..compat.ancestry import is_stock, owner_of
from ..compat.config import dataset_class
from ..compat.rows import is_loaded
from ..toolboxes.common.datasets import (
    build_dataset,
    leaves,
    with_leaves,
    wrapped_datasets,
)
from ..toolboxes.common.formats import DatasetFormat, format_of, labelled_parts
from ..utils.errors import ConfigError
from ..utils.settings import Settings, get_setting, type_name
from .entry import DatasetEntry
from .naming import LabelNames, name_loaded, name_unloaded


class NotLoaded(Exception):
    """A dataset tells its names only once it is loaded, and that was not allowed."""


class Leaf(NamedTuple):
    """A dataset that holds data itself, and wraps none. It may not be loaded yet."""

    dataset: Any
    naming: LabelNames
    #: Whether the dataset was given already built, and so belongs to the user.
    is_given: bool = False

    @property
    def format(self) -> DatasetFormat:
        return format_of(self.dataset)


class OpenedDataset:
    """The dataset of an entry, with the names of its labels.

    A toolbox's own dataset is not loaded yet: its names are read from its files.

    Args:
        entry: A source or a set.
        may_load: Whether to load a dataset whose names cannot be read otherwise. If
            ``False``, such a dataset raises ``NotLoaded``.

    Attributes:
        leaves: The datasets that hold the data.
        has_unwrapped_leaves: Whether the leaves are mmengine datasets that no wrapper
            holds yet.
        whole: The built dataset, unless ``has_unwrapped_leaves``.
    """

    def __init__(self, entry: DatasetEntry, may_load: bool = True) -> None:
        self.entry, self._may_load = entry, may_load
        self.whole: Any = None
        with self._in_scope():
            self.has_unwrapped_leaves = not entry.is_ready and _can_be_taken_apart(
                entry.dataset
            )
            if self.has_unwrapped_leaves:
                self.leaves = [self._open(cfg) for cfg in leaves(entry.dataset)]
            else:
                self.whole = self._load(entry.dataset)
                self.leaves = [
                    Leaf(part, name_loaded(part)) for part in labelled_parts(self.whole)
                ]
                for leaf in self.leaves:
                    self._check_names_not_copied(leaf, leaves(entry.dataset)[0])
        may_convert = entry.keeps_numbers and not entry.is_set
        for leaf in self.leaves:
            leaf.format.check_pipeline(leaf.dataset, may_convert)

    @property
    def namings(self) -> list[LabelNames]:
        """The label names of each leaf."""
        return [leaf.naming for leaf in self.leaves]

    def wrap(self, datasets: Sequence[object]) -> Any:
        """Build the config's wrappers around ``datasets``, which replace its leaves."""
        remaining = iter(datasets)

        def stand_in(_: object) -> Settings:
            dataset = next(remaining)
            return dict(type=lambda: dataset)  # a function survives a deep copy

        with self._in_scope():
            return build_dataset(with_leaves(self.entry.dataset, stand_in))

    def _in_scope(self) -> AbstractContextManager[None]:
        dataset = self.entry.dataset
        scope = dataset.get('_scope_') if isinstance(dataset, Mapping) else None
        return DefaultScope.overwrite_default_scope(scope or self.entry.scope)

    def _load(self, dataset: object) -> Any:
        if isinstance(dataset, Mapping) and not self._may_load:
            raise NotLoaded(f'{type_name(dataset)} tells them only once it is loaded')
        return build_dataset(dataset)

    def _open(self, cfg: Any) -> Leaf:
        if isinstance(cfg, BaseDataset):
            cfg.full_init()
            return Leaf(cfg, name_loaded(cfg), is_given=True)
        kind, entry = dataset_class(cfg), self.entry
        format = format_of(kind)
        is_named_by_type = _type_has_names(kind) and format.target != 'boxes'
        if is_named_by_type and not entry.keeps_numbers:
            is_masks = format.target == 'pixels'
            if entry.copied_names and not entry.copied_type:  # then its type names them
                cfg = {k: v for k, v in cfg.items() if k not in ('metainfo', 'classes')}
                entry = replace(entry, copied_names=None)
            elif entry.copied_type and not entry.copied_names and is_masks:
                _check_type_fits_masks(cfg, kind)
        is_lazy = bool(format.loaders) and _takes_lazy_init(kind)
        if is_lazy:
            dataset = DATASETS.build({**cfg, 'lazy_init': True})
        else:
            dataset = self._load(cfg)
        if not is_lazy or is_loaded(dataset):
            leaf = Leaf(dataset, name_loaded(dataset))
        else:
            naming = name_unloaded(dataset, entry)
            if owner_of(kind, 'load_data_list') not in format.loaders:
                # A custom `load_data_list` may number the classes in another order.
                loaded = name_loaded(self._load(dict(cfg, type=lambda **_: dataset)))
                naming = replace(naming, metainfo=loaded.metainfo, names=loaded.names)
            leaf = Leaf(dataset, naming)
        if entry.copied_names:
            self._check_names_not_copied(leaf, cfg)
        return leaf

    def _check_names_not_copied(self, leaf: Leaf, cfg: object) -> None:
        """Refuse numbers whose names were only copied from another dataset."""
        entry, target = self.entry, leaf.format.target
        if entry.keeps_numbers or entry.copied_names != 'folder':
            return
        if target == 'keypoints':
            return
        is_copied = _lists_classes(cfg) or (
            target and _type_has_names(type(leaf.dataset))
        )
        if not (is_copied and leaf.naming.names) or leaf.naming.is_from_files:
            return
        raise ConfigError(
            'like copied its class names from a dataset in another folder, and they '
            'may not be what its own numbers stand for. Give its dataset '
            "metainfo=dict(classes=...), or say labels='own' if it is numbered as the "
            'model is.'
        )


def _can_be_taken_apart(cfg: object) -> bool:
    """Return whether ``cfg`` holds only mmengine datasets, in unbuilt wrappers."""
    if isinstance(cfg, BaseDataset):
        return not wrapped_datasets(cfg)
    kind = dataset_class(cfg)
    if not isinstance(kind, type):
        return False
    if parts := wrapped_datasets(cfg):
        is_wrapper = is_stock(kind) and not issubclass(kind, BaseDataset)
        return is_wrapper and all(map(_can_be_taken_apart, parts))
    return issubclass(kind, BaseDataset)


def _takes_lazy_init(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    return any(p.name == 'lazy_init' or p.kind is p.VAR_KEYWORD for p in parameters)


def _type_has_names(kind: type) -> bool:
    return bool({'classes', 'from_file'} & set(getattr(kind, 'METAINFO', ())))


def _lists_classes(cfg: object) -> bool:
    return bool(
        get_setting(cfg, 'classes')
        or get_setting(get_setting(cfg, 'metainfo'), 'classes')
    )


def _check_type_fits_masks(cfg: Settings, kind: Any) -> None:
    """Refuse a copied mmseg type that would renumber masks with other class names."""
    names = get_setting(cfg.get('metainfo'), 'classes')
    if names and list(names) != list(kind.METAINFO['classes']):
        raise ConfigError(
            f'the copied {kind.__name__} takes classes for a choice among its own. If '
            "the masks number them 0, 1, ..., give its dataset type='BaseSegDataset' "
            f"and its suffixes; if they have {kind.__name__}'s numbers, "
            f'type={kind.__name__!r}.'
        )
