"""The sources of a train loop: main, and those beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from mmengine.config import Config

from ..compat.dataloader import WORKER_KEYS
from ..errors import blame, log
from ..hashing import derive_key
from ..seeding import preserve_generators
from ..settings import Settings
from ..toolboxes.common.samplers import runs_on
from .labelled import check_copied_classes
from .labels import MainClasses
from .like import LIKE, Likes
from .names import check_name, name_entries
from .parse import BESIDE_MAIN, MAIN, is_dataloader_dict, parse_source
from .routes import Routes
from .sizes import measure
from .source import IndexedSource, Source, row_sampler


def seed_beside_main(run_seed: int, name: str) -> int:
    """A source's seed, which no other source affects. Main has the run's own."""
    # 31 bits, since samplers add the epoch and hand it to NumPy.
    return derive_key(run_seed, name) >> 33


def training_entries(
    main_name: str,
    main: object,
    sources: object,
    order: Sequence[str] | None,
    read_config: Callable[[str], Config],
) -> dict[str, Any]:
    """``train_dataloader`` and the ``sources`` beside it, by name and in full."""
    check_name(main_name, {})
    reserved = {main_name: 'train_dataloader has it; see main_name'}
    others = name_entries(sources, reserved, order)
    likes, entries = Likes({main_name: main, **others}, read_config), {main_name: main}
    for name, entry in others.items():
        with blame(f'source {name!r}'), preserve_generators():
            entries[name] = likes.resolve(entry, (name,))
    return entries


def build_main(name: str, entry: object, run_seed: int) -> Source:
    """The source of ``train_dataloader``."""
    with blame(f'source {name!r}'):
        return measure(parse_source(name, entry, MAIN, run_seed))


def build_sources(
    entries: Mapping[str, Any], run_seed: int, routes: Routes
) -> list[Source]:
    """The sources of ``entries``, of which the first is main."""
    (main_name, main_entry), *others = entries.items()
    sources = {main_name: (main := build_main(main_name, main_entry, run_seed))}
    unused = []
    for name, entry in others:
        # Preserved, so that adding a source leaves the initial weights alone.
        with blame(subject := f'source {name!r}'), preserve_generators():
            routes.check_entry(name, entry)
            seed = seed_beside_main(run_seed, name)
            settings = entry if is_dataloader_dict(entry) else {}
            if settings.get('batch_size', 1) is None and not entry.get('batch_sampler'):
                seed = run_seed  # a stream: stored positions depend on this seed
            source = parse_source(name, entry, BESIDE_MAIN, seed, main_entry)
            check_copied_classes(subject, settings, source.dataset)
            if isinstance(source, IndexedSource):
                source = replace(source, fills=_must_fill(settings, source, main))
                unused += [f'{key} of {name!r}' for key in WORKER_KEYS if key in entry]
            sources[name] = measure(source)
    if unused:
        log(f'Unused, as train_dataloader sets up the one pool: {", ".join(unused)}.')
    return [main, *_with_labels(sources, dict(others), routes)]


def _with_labels(
    sources: Mapping[str, Source], entries: Mapping[str, Any], routes: Routes
) -> Iterator[Source]:
    """Those of ``entries``, each in the classes of its task's main source."""

    @cache  # since it may read a large file
    def classes_of(lead: str) -> MainClasses:
        is_main = lead == next(iter(sources))
        return MainClasses(sources[lead].dataset, 'main' if is_main else repr(lead))

    for name, entry in entries.items():
        source, lead = sources[name], routes.lead(routes.task_of(name), sources)
        labels = entry.get('labels') if is_dataloader_dict(entry) else None
        with blame(subject := f'source {name!r}'), preserve_generators():
            mapped = classes_of(lead).match(subject, source.dataset, labels)
        yield replace(source, labels=mapped)


def _must_fill(entry: Settings, source: Source, main: Source) -> bool:
    """Whether a source says nothing of its batches, where they are meant to be full."""
    wrote, model = (entry[LIKE]['wrote'], source) if LIKE in entry else (entry, main)
    if {'sampler', 'batch_sampler', 'drop_last'} & set(wrote):
        return False
    batch_sampler = getattr(model.loader, 'batch_sampler', None)
    is_endless = runs_on(row_sampler(batch_sampler)) or (
        isinstance(model, IndexedSource) and model.regular is False
    )
    return is_endless or bool(getattr(batch_sampler, 'drop_last', False))
