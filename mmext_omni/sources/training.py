"""The sources of a train loop: main, and those beside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..compat.dataloader import WORKER_KEYS
from ..errors import blame, log
from ..hashing import derive_key
from ..seeding import preserve_generators
from .names import check_name, name_entries
from .parse import BESIDE_MAIN, MAIN, parse_source
from .sizes import measure
from .source import IndexedSource, Source


def seed_beside_main(run_seed: int, name: str) -> int:
    """A source's seed, which no other source affects. Main has the run's own."""
    # 31 bits, since samplers add the epoch and hand it to NumPy.
    return derive_key(run_seed, name) >> 33


def training_entries(
    main_name: str, main: object, sources: object, order: Sequence[str] | None
) -> dict[str, object]:
    """``train_dataloader``, and then the ``sources`` beside it, by name."""
    check_name(main_name, {})
    reserved = {main_name: 'train_dataloader has it; see main_name'}
    return {main_name: main, **name_entries(sources, reserved, order)}


def build_main(name: str, entry: object, run_seed: int) -> Source:
    """The source of ``train_dataloader``."""
    with blame(f'source {name!r}'):
        return measure(parse_source(name, entry, MAIN, run_seed))


def build_sources(entries: Mapping[str, object], run_seed: int) -> list[Source]:
    """The sources of ``entries``, of which the first is main."""
    (main_name, main), *others = entries.items()
    sources = [build_main(main_name, main, run_seed)]
    unused = []
    for name, entry in others:
        # Preserved, so that adding a source leaves the initial weights alone.
        with blame(f'source {name!r}'), preserve_generators():
            seed = seed_beside_main(run_seed, name)
            if isinstance(entry, Mapping) and entry.get('batch_size', 1) is None:
                seed = seed if entry.get('batch_sampler') else run_seed  # a stream's
            sources.append(measure(parse_source(name, entry, BESIDE_MAIN, seed, main)))
        if isinstance(sources[-1], IndexedSource) and isinstance(entry, Mapping):
            unused += [f'{key} of {name!r}' for key in WORKER_KEYS if key in entry]
    if unused:
        log(f'Unused, as train_dataloader sets up the one pool: {", ".join(unused)}.')
    return sources
