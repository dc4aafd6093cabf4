"""From the ``sources`` of a config to source objects."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mmengine.logging import print_log
from mmengine.runner import Runner
from torch.utils.data import DataLoader, IterableDataset

from ..compat.dataloader import stop_persistent_workers
from ..errors import ConfigError, blame, check_count, check_keys
from .builder import build_dataloader, build_dataset, build_function
from .indexed import IndexedSource, check_not_empty
from .loader import SeededDataLoader, is_indexed
from .pool import POOL_KEYS, usable_options
from .seeding import preserve_generators
from .source import Source
from .stream import StreamSource

_ORDER_KEYS = ('sampler', 'batch_sampler', 'num_batch_per_epoch')
_MMENGINE_KEYS = ('disable_subprocess_warning', '_scope_')
LOADER_KEYS = (
    'dataset',
    'batch_size',
    *_ORDER_KEYS,
    'shuffle',
    'drop_last',
    'collate_fn',
    'worker_init_fn',
    'generator',
    *POOL_KEYS,
    *_MMENGINE_KEYS,
)


def name_entries(entries: Any, reserved: Mapping[str, str]) -> dict[str, Any]:
    """``sources`` as a dict by name, without the entries that are switched off.

    Args:
        entries: A dict by name, a list, or ``None``.
        reserved: Names that cannot be used, each with the reason.
    """
    if isinstance(entries, (list, tuple)):
        entries = {f'aux{number}': entry for number, entry in enumerate(entries)}
    if not isinstance(entries, (Mapping, type(None))):
        raise ConfigError(
            f'sources must be a dict by name or a list, but is {entries!r}.'
        )
    named = {
        name: entry
        for name, entry in (entries or {}).items()
        if entry is not None and name not in ('_scope_', '_delete_')
    }
    for name in named:
        check_name(name, reserved)
    return named


def check_name(name: Any, reserved: Mapping[str, str]) -> None:
    """Refuse a name that is not text, or is one of ``reserved``."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f'{name!r} cannot be a name. Use a string that is not empty.')
    if name in reserved:
        raise ConfigError(
            f'{name!r} cannot be a name: {reserved[name]}. Choose another.'
        )


def inherit(cfg: Mapping[str, Any], parent: Any, keys: Iterable[str]) -> dict[str, Any]:
    """``cfg``, with the ``keys`` it lacks from ``parent``, a config or a loader."""
    given = {
        key: parent.get(key)
        if isinstance(parent, Mapping)
        else getattr(parent, key, None)
        for key in keys
    }
    if not isinstance(cfg.get('batch_sampler', {}), (Mapping, type(None))):
        given.pop('batch_size', None)  # a built batch sampler has its own
    return {**{key: value for key, value in given.items() if value is not None}, **cfg}


def read_loader_config(cfg: Mapping[str, Any], *more_keys: str) -> dict[str, Any]:
    """Check a dataloader dict, and return a copy with its dataset built."""
    check_keys('key', cfg, (*LOADER_KEYS, *more_keys))
    if cfg.get('dataset') is None:
        raise ConfigError('it has no dataset. Add dataset=dict(type=...).')
    if cfg.get('batch_size') is not None:
        check_count('batch_size', cfg['batch_size'])
    if not cfg.get('in_order', True):
        raise ConfigError(
            'in_order=False would hand batches to the wrong steps. Remove it.'
        )
    return usable_options({**cfg, 'dataset': build_dataset(cfg['dataset'])})


def stock_loader(cfg: Mapping[str, Any], seed: int) -> DataLoader:
    """The loader that mmengine makes of ``cfg``, whose dataset is already built."""
    dataset = cfg['dataset']
    options = {key: value for key, value in cfg.items() if key != '_scope_'}
    # Behind a function, the dataset survives mmengine's deep copy of the config.
    options['dataset'] = dict(type=lambda: dataset)
    return Runner.build_dataloader(options, seed=seed)


def stream_loader(cfg: Mapping[str, Any]) -> DataLoader:
    """The loader of a config whose dataset is built, and iterable."""
    for key in _ORDER_KEYS:
        if cfg.get(key) is not None:
            raise ConfigError(
                f'an iterable dataset orders itself, but {key} is {cfg[key]!r}. Set '
                f'{key}=None.'
            )
    unused = (*_ORDER_KEYS, *_MMENGINE_KEYS)
    options = {key: value for key, value in cfg.items() if key not in unused}
    return build_dataloader(**{'batch_size': 1, **options})


def build_sources(
    main: Any, main_name: str, entries: Any, run_seed: int
) -> list[Source]:
    """Main's source, and then the others in config order."""
    check_name(main_name, {})
    others = name_entries(
        entries, {main_name: 'train_dataloader has it; see main_name'}
    )
    sources = [build_main(main_name, main, run_seed)]
    unused = []
    for name, entry in others.items():
        # Preserved, so that adding a source leaves the initial weights alone.
        with blame(f'source {name!r}'), preserve_generators():
            sources.append(_build_other(name, entry, main, run_seed))
        if isinstance(sources[-1], IndexedSource):
            unused += [f'{key} of {name!r}' for key in POOL_KEYS if key in entry]
    if unused:
        print_log(
            f'Unused, as train_dataloader sets up the one pool: {", ".join(unused)}.',
            logger='current',
            level=logging.WARNING,
        )
    return sources


def build_main(name: str, main: Any, run_seed: int) -> Source:
    """The source of ``train_dataloader``: a config, or a loader."""
    with blame(f'source {name!r}'):
        if isinstance(main, Mapping):
            cfg = read_loader_config(main, 'max_bad_samples')
            return _from_config(name, True, cfg, run_seed)
        if not is_indexed(main):
            return StreamSource(name, True, ready_loader(main))
        stop_persistent_workers(main)  # the pool takes over
        make_loader: Callable[[int], DataLoader] = lambda seed: main  # noqa: E731
        budget = 0
        if isinstance(main, SeededDataLoader):
            make_loader, budget = main.reseed or make_loader, main.bad_rows.budget
        return IndexedSource(name, True, make_loader, run_seed, budget)


def _build_other(name: str, entry: Any, main: Any, run_seed: int) -> Source:
    if not isinstance(entry, Mapping) or ('type' in entry and 'dataset' not in entry):
        return StreamSource(name, False, ready_loader(entry))
    cfg = inherit(entry, main, ('batch_size', 'collate_fn'))
    cfg = read_loader_config(cfg, 'max_bad_samples')
    if not isinstance(cfg['dataset'], IterableDataset):
        cfg = {key: value for key, value in cfg.items() if key not in POOL_KEYS}
        # Else mmengine adds one that seeds the workers, which main's already does.
        cfg.setdefault('worker_init_fn', dict(type=_do_nothing))
    return _from_config(name, False, cfg, run_seed)


def _from_config(
    name: str, is_main: bool, cfg: dict[str, Any], run_seed: int
) -> Source:
    if isinstance(cfg['dataset'], IterableDataset):
        return StreamSource(name, is_main, stream_loader(cfg))
    budget = cfg.pop('max_bad_samples', 0)
    check_not_empty(cfg['dataset'])  # before a sampler divides by its length
    if 'sampler' not in cfg:
        cfg['sampler'] = dict(type='DefaultSampler', shuffle=cfg.pop('shuffle', True))
        if getattr(cfg['dataset'], 'split_huge_listfile_byrank', False):
            cfg['sampler'].update(type='OmniSampler', presharded=True)
    if cfg.get('batch_size', 1) is None and cfg.get('batch_sampler') is None:
        return StreamSource(name, is_main, stock_loader(cfg, run_seed))
    return IndexedSource(
        name, is_main, lambda seed: stock_loader(cfg, seed), run_seed, budget
    )


def ready_loader(entry: Any) -> Any:
    """A loader given as it is, as a function, or as ``dict(type=function, ...)``."""
    entry = build_function(entry)
    loader = entry() if callable(entry) and not isinstance(entry, Iterable) else entry
    if not isinstance(loader, Iterable) or isinstance(loader, (str, Mapping)):
        raise ConfigError(
            f'it is {loader!r}. Give a dataloader dict, or a function that returns a '
            'loader.'
        )
    return loader


def _do_nothing(worker_id: int) -> None:
    pass
