"""Builds a run's real plan over datasets that may be only a length."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from mmengine.runner import Runner

from ..compat.runner import shared_seed
from ..labels.config import RunConfig
from ..labels.run import RunClasses
from ..mixing import MIXES, Mix, RunShape, SourceShape
from ..planning.plan import Plan
from ..planning.summary import Origin, origins_of
from ..sources.config_files import read_for
from ..sources.like import LIKE
from ..sources.parse import MAIN, ROW_KEYS, inherit, is_dataloader_dict, parse_source
from ..sources.routes import Routes
from ..sources.sizes import count_pass
from ..sources.source import IndexedSource
from ..sources.train_sources import build_sources
from ..sources.train_spec import TrainSpec
from ..utils.errors import (
    ConfigError,
    check_count,
    check_keys,
    describe_error_briefly,
    error_context,
)
from ..utils.settings import Settings, type_name
from .dry_datasets import DryDatasets
from .pretending import pretend_ranks

_ANY_SIZE = 10**9


class _SizedDataset:
    """Stands in for a dataset of which only the length matters."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def get_gt_labels(self) -> np.ndarray:
        return np.arange(self._size) % 10_000


def build_dry_plan(
    runner: Runner,
    dataloader: object,
    notes: list[str],
    dataset_size: int | Mapping[str, int] | None,
    needs_epoch_length: bool,
    config: RunConfig | None,
    spec: TrainSpec,
) -> tuple[Plan, list[Origin], RunClasses | None]:
    """Build the plan of rank 0, and return it with its origins and its classes.

    A dataset is built only if the run depends on its length and ``dataset_size`` does
    not give it. What had to be left out is added to ``notes``. ``config`` is ``None``
    for a stock loop, which maps no labels.
    """
    built_mix = MIXES.build(spec.mix_config)
    entries = spec.entries(dataloader, partial(read_for, runner))
    origins = origins_of(entries)
    sizes = _read_sizes(dataset_size, list(entries))
    for name, entry in entries.items():
        if isinstance(entry, Mapping) and entry.get('num_batch_per_epoch'):
            sizes.setdefault(name, _ANY_SIZE)  # it is cut to that many batches anyway
    known = _sizes_needed(
        built_mix, list(entries), sizes, spec.epoch_length, needs_epoch_length
    )

    with pretend_ranks(runner.world_size):
        to_build = [
            name
            for name in known
            if name not in sizes and is_dataloader_dict(entries[name])
        ]
        datasets = DryDatasets(
            config, entries, spec.classes, to_build, dataset_size is None
        )
        for name, entry in entries.items():
            with error_context(f'source {name!r}'):
                size = sizes.get(name) if name in known else _ANY_SIZE
                build_dataset = partial(datasets.build, name)
                entries[name] = _for_planning(
                    name, entry, dataloader, size, build_dataset, notes
                )
        built = build_sources(
            entries,
            shared_seed(runner),
            Routes(),
            are_joint=built_mix.combine is not None,
        )
    notes += datasets.notes()
    unsized = {s.name: replace(s, rows=None, pass_length=None) for s in built}
    built = [s if s.name in known else unsized[s.name] for s in built]
    return Plan(built, built_mix, spec.epoch_length), origins, datasets.classes


def _read_sizes(dataset_size: object, names: list[str]) -> dict[str, int]:
    if not isinstance(dataset_size, Mapping):
        dataset_size = {} if dataset_size is None else {None: dataset_size}
    sizes = {name or names[0]: size for name, size in dataset_size.items()}
    with error_context('dataset size'):
        check_keys('source', sizes, names)
    return {n: check_count(f'the dataset size of {n!r}', s) for n, s in sizes.items()}


def _sizes_needed(
    mix: Mix,
    names: list[str],
    given: Collection[str],
    epoch_length: int | None,
    needs_epoch_length: bool,
) -> set[str]:
    """Return the sources whose size must be known.

    These are the ``given`` ones, and the fewest others that the mix accepts.
    """
    for known in ({*given}, {*given, names[0]}):
        sizes = [_ANY_SIZE if name in known else None for name in names]
        shapes = [SourceShape(name, size, size) for name, size in zip(names, sizes)]
        length = epoch_length or mix.epoch_length(shapes)
        if length is None and needs_epoch_length:
            continue
        try:
            mix.bind(RunShape(shapes, 1, length))
        except ConfigError:
            continue
        return known
    return set(names)


def _for_planning(
    name: str,
    entry: Any,
    main: object,
    size: int | None,
    build: Callable[[], object],
    notes: list[str],
) -> Any:
    """Return ``entry`` without its loading options, and with samplers that work dry."""
    if not is_dataloader_dict(entry) or 'dataset' not in entry:  # a ready loader
        if size is None:
            return entry
        entry = inherit({}, entry, ('batch_size', 'drop_last'))
    cfg = inherit(entry, main, ('batch_size',))
    cfg = {key: cfg[key] for key in (*ROW_KEYS, LIKE, '_scope_') if key in cfg}
    cfg['dataset'] = _SizedDataset(size) if size else build()
    if size == _ANY_SIZE and not cfg.get('num_batch_per_epoch'):
        return dict(dataset=cfg['dataset'], batch_size=cfg.get('batch_size') or 1)

    batch_sampler = cfg.pop('batch_sampler', None)
    if cfg.get('sampler') is not None:
        error = _sampling_error(cfg)
        if error is not None:
            notes.append(_left_out_note('sampler', cfg['sampler'], name, error))
            cfg['sampler'] = dict(type='DefaultSampler')
    if batch_sampler is not None:
        batched = dict(cfg, batch_sampler=batch_sampler)
        batched.setdefault('sampler', dict(type='DefaultSampler'))
        error = _sampling_error(batched)
        if error is None:
            return batched
        notes.append(_left_out_note('batch sampler', batch_sampler, name, error))
        cfg = inherit(cfg, batch_sampler, ('batch_size', 'drop_last'))
    return cfg


def _sampling_error(cfg: Settings) -> Exception | None:
    try:
        source = parse_source('', cfg, MAIN, 0)
        if isinstance(source, IndexedSource):
            count_pass(source, len(source.dataset))
    except Exception as error:
        return error
    return None


def _left_out_note(kind: str, cfg: object, source: str, error: Exception) -> str:
    return (
        f'Left out the {kind} {type_name(cfg)} of source {source!r}, and counted plain '
        f'batches over its rows: {describe_error_briefly(error)}'
    )
