"""Builds the sources of a train loop: main, and those beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from ..compat.dataloader import WORKER_KEYS
from ..toolboxes.common.samplers import has_fixed_size, is_infinite_sampler
from ..utils.errors import error_context, log
from ..utils.hashing import derive_key
from ..utils.seeding import preserve_generators
from ..utils.settings import Settings
from .like import LIKE
from .parse import (
    BESIDE_MAIN,
    MAIN,
    check_dataloader_dict,
    is_dataloader_dict,
    parse_source,
)
from .routes import Routes
from .sizes import measure
from .source import IndexedSource, PassKind, Source, row_sampler


def seed_beside_main(run_seed: int, name: str) -> int:
    """Derive a source's seed, which no other source affects. Main has the run's."""
    # 31 bits, since samplers add the epoch and hand it to NumPy.
    return derive_key(run_seed, name) >> 33


class LabelledDataset(Protocol):
    """A source's dataset, and what gives its samples the model's labels, if needed."""

    @property
    def dataset(self) -> Any: ...

    @property
    def for_model(self) -> Callable[[object], Any] | None: ...


#: Builds the dataset of a source, by the source's name.
DatasetBuilder = Callable[[str], LabelledDataset]


def build_sources(
    entries: Mapping[str, Any],
    run_seed: int,
    routes: Routes,
    open_datasets: Callable[[Mapping[str, object]], DatasetBuilder] | None = None,
    are_joint: bool = False,
    has_norms: bool = False,
) -> list[Source]:
    """Build the sources of ``entries``, of which the first is main.

    Args:
        entries: Dataloader dicts or ready loaders, by name.
        run_seed: The seed of the run.
        routes: The routes of the model.
        open_datasets: Is called with the dataset of each ready loader, once all entries
            have been checked, and returns the builder of every dataset. Without it,
            datasets are built as they are.
        are_joint: Whether all sources feed each step, so that each has a quota.
        has_norms: Whether the model has BatchNorm, which a batch of one may crash.
    """
    main_name, main_entry = next(iter(entries.items()))

    def parse(name: str, entry: object) -> Source:
        if name == main_name:
            return parse_source(name, entry, MAIN, run_seed)
        seed = _seed_of(name, entry, run_seed)
        return parse_source(name, entry, BESIDE_MAIN, seed, main_entry)

    ready = {}
    for name, entry in entries.items():
        with _building(name, main_name):
            if not is_dataloader_dict(entry):
                ready[name] = parse(name, entry)
            elif name == main_name:
                check_dataloader_dict(entry, MAIN)
            else:
                routes.check_entry(name, entry)
                check_dataloader_dict(entry, BESIDE_MAIN, main_entry)
    datasets = {name: source.dataset for name, source in ready.items()}
    build = open_datasets(datasets) if open_datasets else None

    sources: list[Source] = []
    for name, entry in entries.items():
        with _building(name, main_name):
            built = build(name) if build else None
            settings = {} if name in ready else entry
            with_dataset = {**settings, 'dataset': built.dataset} if built else entry
            source = ready.get(name) or parse(name, with_dataset)
            source = replace(source, labels=built.for_model if built else None)
            if isinstance(source, IndexedSource) and name not in ready:
                if sources:
                    must_fill = (
                        are_joint
                        or has_norms
                        or _inherits_full_batches(entry, source, sources[0])
                    )
                else:  # alone, main is loaded as the stock loop loads it
                    must_fill = are_joint and len(entries) > 1
                source = replace(
                    source, fills_short_batches=must_fill and _may_fill(entry)
                )
            sources.append(measure(source))
    _warn_of_worker_keys(entries, sources[1:])
    return sources


@contextmanager
def _building(name: str, main_name: str) -> Iterator[None]:
    # The generators are preserved, so adding a source leaves the initial weights alone.
    with (
        error_context(f'source {name!r}'),
        nullcontext() if name == main_name else preserve_generators(),
    ):
        yield


def _seed_of(name: str, entry: object, run_seed: int) -> int:
    settings = entry if isinstance(entry, Mapping) and is_dataloader_dict(entry) else {}
    if settings.get('batch_size', 1) is None and not settings.get('batch_sampler'):
        return run_seed  # a stream: stored positions depend on this seed
    return seed_beside_main(run_seed, name)


def _warn_of_worker_keys(entries: Mapping[str, Any], others: Sequence[Source]) -> None:
    pooled = [source.name for source in others if isinstance(source, IndexedSource)]
    keys = [
        f'{key} of {n!r}' for n in pooled for key in WORKER_KEYS if key in entries[n]
    ]
    if keys:
        log(
            f"Ignoring {', '.join(keys)}: all sources share train_dataloader's workers."
        )


def _may_fill(entry: Settings) -> bool:
    """Return whether an entry leaves open what becomes of a pass's last rows."""
    wrote = entry[LIKE]['wrote'] if LIKE in entry else entry
    sampler = entry.get('batch_sampler')
    # Any other batch sampler may vary its sizes on purpose.
    is_plain = sampler is None or (
        isinstance(sampler, Mapping) and has_fixed_size(sampler)
    )
    return is_plain and not (
        'drop_last' in wrote
        or ('batch_sampler' in wrote and 'drop_last' in (sampler or {}))
    )


def _inherits_full_batches(entry: Settings, source: Source, main: Source) -> bool:
    # A copy takes after its original, unless it has replaced the sampler.
    wrote = set(entry[LIKE]['wrote']) if LIKE in entry else {'sampler'}
    return _has_full_batches(main if wrote & {'sampler', 'batch_sampler'} else source)


def _has_full_batches(source: Source) -> bool:
    batch_sampler = getattr(source.loader, 'batch_sampler', None)
    is_endless = is_infinite_sampler(row_sampler(batch_sampler)) or (
        isinstance(source, IndexedSource) and source.pass_kind is PassKind.RUNS_ON
    )
    return is_endless or bool(getattr(batch_sampler, 'drop_last', False))
