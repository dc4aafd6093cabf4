"""Parses dataloader dicts and ready loaders into sources. No other module does."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from mmengine.dataset import pseudo_collate
from mmengine.dist import get_dist_info
from mmengine.registry import FUNCTIONS, DefaultScope
from mmengine.runner import Runner
from torch.utils.data import DataLoader, IterableDataset

from ..compat.dataloader import (
    WORKER_KEYS,
    copy_loader,
    stop_persistent_workers,
    usable_options,
)
from ..compat.easycv import is_split_by_rank
from ..distributed.collectives import across_ranks
from ..toolboxes.common.datasets import build_dataset, why_empty
from ..utils.errors import (
    ConfigError,
    check_count,
    check_keys,
    check_limit,
    is_number,
    quote_some,
)
from ..utils.settings import DIRECTIVES, Settings, get_setting, without_directives
from .like import LIKE
from .like_datasets import FILE_SPECIFIC_KEYS
from .source import IndexedSource, IterableSource, Source, SourceLoader

_ORDER_KEYS = ('sampler', 'batch_sampler', 'num_batch_per_epoch')
#: The keys that decide which rows a batch holds.
ROW_KEYS = ('dataset', 'batch_size', *_ORDER_KEYS, 'shuffle', 'drop_last')
_LIMITS = dict(batch_size=1_000_000, num_workers=1000, prefetch_factor=1000)
_FUNCTION_KEYS = ('collate_fn', 'worker_init_fn')
_OTHER_KEYS = ('generator', 'disable_subprocess_warning', 'max_bad_samples')
#: Read before a dict gets here, by ``LikeResolver`` and by ``labels/``.
_READ_EARLIER = ('like', *FILE_SPECIFIC_KEYS, LIKE)
_KEYS = (*ROW_KEYS, *_FUNCTION_KEYS, *WORKER_KEYS, *_OTHER_KEYS, *DIRECTIVES)


class SourceRole(NamedTuple):
    """The rules for parsing a source, which depend on what the source is for."""

    #: The keys that its dict takes from main's, unless it sets them.
    inherits: tuple[str, ...] = ()
    #: Whether its dict sets up the workers. An iterable dataset's dict always does.
    has_workers: bool = True
    #: Whether it shuffles by default, and must have rows on every rank.
    trains: bool = False
    #: Whether it is scored, and so may swap no bad row.
    scored: bool = False
    #: The keys that its dict may have, besides those of a stock dataloader dict.
    more_keys: tuple[str, ...] = ()


MAIN = SourceRole(
    trains=True, more_keys=('labels', 'background', 'absent', 'loss_weight')
)
BESIDE_MAIN = SourceRole(
    ('batch_size', 'collate_fn'),
    has_workers=False,
    trains=True,
    more_keys=('like', *MAIN.more_keys),
)
EVALUATION = SourceRole(
    ('batch_size', 'collate_fn', *WORKER_KEYS),
    scored=True,
    more_keys=('like', *FILE_SPECIFIC_KEYS),
)
ALONE = SourceRole()


def is_dataloader_dict(entry: object) -> bool:
    """Return whether ``entry`` is a dataloader dict, not a loader or a call for one."""
    return isinstance(entry, Mapping) and 'type' not in entry


def inherit(cfg: Settings, parent: object, keys: Iterable[str]) -> dict[str, Any]:
    """Return ``cfg``, with the ``keys`` that it lacks taken from ``parent``.

    ``parent`` is a config or a loader.
    """
    read = parent.get if isinstance(parent, Mapping) else partial(getattr, parent)
    inherited = {key: read(key, None) for key in keys}
    if not isinstance(cfg.get('batch_sampler'), (Mapping, type(None))):
        inherited.pop('batch_size', None)  # a built batch sampler has its own
    inherited = {key: value for key, value in inherited.items() if value is not None}
    return {**inherited, **cfg}


def parse_source(
    name: str, entry: Any, role: SourceRole, seed: int, main: object = None
) -> Source:
    """Build the source that ``entry`` describes, without measuring it.

    Args:
        name: The source's name.
        entry: A dataloader dict, a loader, or a function that returns one.
        role: What the source is for.
        seed: The seed of its sampler and its samples.
        main: The dict, or the loader, that it inherits from.
    """
    weight = 1
    if role.trains and has_loss_weight(entry):
        entry = dict(entry)
        weight = entry.pop('loss_weight')
        if not is_number(weight) or weight < 0:
            raise ConfigError(f'loss_weight must be 0 or more, but is {weight!r}.')
    if is_dataloader_dict(entry):
        source = _from_dict(name, entry, role, seed, main)
    else:
        source = _from_loader(name, ready_loader(entry), role, seed)
    return replace(source, loss_weight=weight)


def _from_dict(
    name: str, entry: Settings, role: SourceRole, seed: int, main: object
) -> Source:
    check_dataloader_dict(entry, role, main)
    cfg = inherit(entry, main, role.inherits)
    scope = cfg.get('_scope_')
    with DefaultScope.overwrite_default_scope(scope):
        cfg['dataset'] = build_dataset(cfg['dataset'])
        cfg.update({k: build_function(cfg[k]) for k in _FUNCTION_KEYS if k in cfg})
    cfg = {k: v for k, v in without_directives(cfg).items() if k not in _READ_EARLIER}
    if isinstance(cfg['dataset'], IterableDataset):
        if role.scored:
            cfg.pop('drop_last', None)
        if _must_drop_collate_fn(entry):
            cfg.pop('collate_fn', None)
        return IterableSource(name, _build_stream_loader(cfg), seed)

    budget = check_count('max_bad_samples', cfg.pop('max_bad_samples', 0), minimum=0)
    if role.trains:
        check_not_empty(cfg['dataset'])  # before a sampler divides by its length
    if not role.has_workers:
        cfg = {key: value for key, value in cfg.items() if key not in WORKER_KEYS}
        cfg.setdefault('worker_init_fn', None)  # main's already seeds the workers
    if role.scored:
        cfg.pop('shuffle', None)
    if 'sampler' not in cfg:
        shuffle = cfg.pop('shuffle', role.trains)
        cfg['sampler'] = dict(type='DefaultSampler', shuffle=shuffle)
        if role.trains and is_split_by_rank(cfg['dataset']):
            cfg['sampler'].update(type='OmniSampler', presharded=True)
    make_loader = partial(_build_indexed_loader, usable_options(cfg), scope)
    loader = make_loader(seed)
    if loader.batch_sampler is None:  # each index is a whole batch
        return Source(name, loader, seed)
    return IndexedSource(
        name, loader, seed, max_bad_samples=budget, make_loader=make_loader
    )


def _batches_itself(cfg: object) -> bool:
    if not isinstance(cfg, Mapping) or any(map(cfg.get, _ORDER_KEYS)):
        return False
    return cfg.get('batch_size', 1) is None


def check_dataloader_dict(
    entry: Settings, role: SourceRole, main: object = None
) -> None:
    """Check a dataloader dict, without building its dataset."""
    cfg = inherit(entry, main, role.inherits)
    check_keys('key', [key for key in cfg if key != LIKE], (*_KEYS, *role.more_keys))
    if 'like' in cfg:
        raise ConfigError("like belongs beside a set's dataloader, not inside it.")
    if cfg.get('dataset') is None:
        raise ConfigError('it has no dataset. Add dataset=dict(type=...).')
    dataset = cfg['dataset']
    if isinstance(dataset, Mapping) and 'type' not in dataset:
        raise ConfigError(
            f'its dataset has no type, only {quote_some(list(dataset))}. Add '
            "like='main' beside dataset to change a copy of main's, or write the "
            'dataset out.'
        )
    for key, limit in _LIMITS.items():
        for settings in (cfg, cfg.get('batch_sampler')):
            check_limit(key, get_setting(settings, key), limit)
    if cfg.get('batch_size') is not None:
        check_count('batch_size', cfg['batch_size'])
    if not cfg.get('in_order', True):
        raise ConfigError(
            'in_order=False would hand batches to the wrong steps. Remove it.'
        )
    if role.scored:
        refuse_any(cfg, ['max_bad_samples'], 'evaluation, which scores every row')
    if _batches_itself(main) and not {'batch_size', 'batch_sampler'} & set(cfg):
        raise ConfigError(
            'the main loader has batch_size=None, and so none to pass on. Set '
            'batch_size here: a number, or None if this one batches itself too.'
        )


def _build_indexed_loader(cfg: Settings, scope: str | None, seed: int) -> DataLoader:
    """Let mmengine build a loader around the built dataset and functions of ``cfg``."""
    options = {key: value for key, value in cfg.items() if key not in _FUNCTION_KEYS}
    # Behind a function, the dataset survives mmengine's deep copy of the config.
    options['dataset'] = dict(type=lambda: cfg['dataset'])
    with DefaultScope.overwrite_default_scope(scope):
        loader = Runner.build_dataloader(options, seed=seed)
    loader.collate_fn = cfg.get('collate_fn') or loader.collate_fn
    loader.worker_init_fn = cfg.get('worker_init_fn', loader.worker_init_fn)
    return loader


def _build_stream_loader(cfg: Settings) -> DataLoader:
    for key in _ORDER_KEYS:
        if cfg.get(key) is not None:
            raise ConfigError(
                f'an iterable dataset orders itself, but {key} is {cfg[key]!r}. Set '
                f'{key}=None.'
            )
    refuse_any(cfg, ['shuffle', 'max_bad_samples'], 'an iterable dataset')
    keys = ('dataset', 'drop_last', 'worker_init_fn', *WORKER_KEYS)
    options = usable_options({key: cfg[key] for key in keys if key in cfg})
    size, collate_fn = cfg.get('batch_size', 1), cfg.get('collate_fn')
    if size is None:  # its items are batches, so it decides whether one is short
        options.pop('drop_last', None)
    else:
        size = check_count('batch_size', size)
        dataset_collate = getattr(cfg['dataset'], 'collate_fn', None)
        collate_fn = collate_fn or dataset_collate or pseudo_collate
    return DataLoader(batch_size=size, collate_fn=collate_fn, **options)


def _must_drop_collate_fn(entry: Settings) -> bool:
    """Return whether ``entry`` sets ``batch_size=None``, and no ``collate_fn``."""
    wrote = entry[LIKE]['wrote'] if LIKE in entry else entry
    batches_itself = 'batch_size' in wrote and entry.get('batch_size', 1) is None
    return batches_itself and 'collate_fn' not in wrote


def _from_loader(name: str, loader: Any, role: SourceRole, seed: int) -> Source:
    if isinstance(loader, SourceLoader):
        source = replace(loader.source, loader=loader)
    elif type(loader) is DataLoader and _has_rows(loader):
        source = IndexedSource(name, loader, seed)
    else:
        if type(loader) is DataLoader and role.scored:
            loader = _without_drop_last(loader)
        return Source(name, loader, seed)
    if isinstance(source, IterableSource) and role.scored:
        source = replace(source, loader=_without_drop_last(loader))
    if isinstance(source, IndexedSource) and not role.has_workers:
        return Source(name, loader, seed)  # it keeps the workers that it was given
    stop_persistent_workers(loader)  # ours take over
    source = replace(source, name=name, seed=seed, ranks=get_dist_info())
    return replace(source, max_bad_samples=0) if role.scored else source.with_seed(seed)


def _without_drop_last(stream: DataLoader) -> DataLoader:
    return copy_loader(stream, drop_last=False) if stream.drop_last else stream


def _has_rows(loader: DataLoader) -> bool:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return not is_stream and loader.batch_sampler is not None


def build_function(function: object) -> Any:
    """Build the function of ``dict(type=..., **arguments)``, or of a dotted path."""
    if not isinstance(function, (Mapping, str)):
        return function
    if isinstance(function, str):
        arguments: dict[str, Any] = dict(type=function)
    else:
        arguments = without_directives(function)
    name = arguments.pop('type', None)
    found = FUNCTIONS.get(name) if isinstance(name, str) else name
    if not callable(found):
        raise ConfigError(
            f'found no function {name!r}. Register it in FUNCTIONS, or give its '
            'dotted path.'
        )
    return partial(found, **arguments)


def ready_loader(entry: object) -> Iterable[Any]:
    """Return the loader that ``entry`` is, or that its function makes.

    The function may be given as it is, or as ``dict(type=function, ...)``.
    """
    names_nothing = isinstance(entry, str) and FUNCTIONS.get(entry) is None
    loader = entry if names_nothing else build_function(entry)
    if callable(loader) and not isinstance(loader, Iterable):
        loader = loader()
    if not isinstance(loader, Iterable) or isinstance(loader, (str, Mapping)):
        raise ConfigError(
            f'it is {loader!r}. Give a dataloader dict, or a function that returns a '
            'loader.'
        )
    return loader


def has_loss_weight(entry: object) -> bool:
    """Return whether ``entry`` has a ``loss_weight`` that is not for its function."""
    if not isinstance(entry, Mapping) or 'loss_weight' not in entry:
        return False
    function = build_function(dict(type=entry['type'])) if 'type' in entry else None
    return not function or 'loss_weight' not in inspect.signature(function).parameters


def refuse_any(settings: Settings, keys: Iterable[str], reason: str) -> None:
    """Refuse the first of ``keys`` that is switched on."""
    for key in keys:
        if settings.get(key):
            raise ConfigError(
                f'{key}={settings[key]!r} has no effect with {reason}. Remove it.'
            )


def check_not_empty(dataset: Sized) -> None:
    """Refuse, on every rank, a dataset that is empty on any."""
    if across_ranks(len(dataset), 'min') == 0:
        where = ' on some rank' if across_ranks(len(dataset), 'max') else ''
        raise ConfigError(f'its dataset is empty{where}. {why_empty(dataset)}')
