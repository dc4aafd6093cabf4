"""Loads the very batches that an iteration of a run trained on, on every rank.

A job's training history says which batch of which source each step took. With the seed,
that gives the rows and their augmentation, whatever the mix did. The history also has
checksums of some batches nearby, which show whether the config still gives the same.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.runner import Runner
from rich.progress import Progress

from ..evaluation.switching_off import disable_validation
from ..loading.marks import mark_of
from ..mixing.combine import COMBINATIONS, Step
from ..planning.order import Draw, SamplerOrder
from ..preview.pretending import pretend_ranks
from ..report.jobs import jobs_up_to, lineage, stops_of
from ..sources.source import IndexedSource
from ..state.train_history import Stretch, TrainHistory
from ..toolboxes.common.pipelines import caches_samples, transforms_of
from ..utils.errors import ConfigError, check_keys, error_context
from ..utils.patching import overriding
from ..utils.seeding import seed_everything
from ..utils.settings import type_name
from .broken import NOT_FINITE, is_finite
from .datasets import Loaded, load_draws, sources_of
from .page import Gallery, Page, Picture
from .pictures import SampleDrawer
from .start import TakeOver, build_runner, trial_config

#: Beyond so many pictures on a page, samples are only named.
_MOST_PICTURES = 400


def find_stretch(folder: Path, iteration: int) -> tuple[TrainHistory, Stretch]:
    """Return the record of an iteration, in the jobs that led to the folder's last."""
    jobs, _ = jobs_up_to(folder)
    if not jobs:
        raise ConfigError(
            f'{folder} has no log of a training. Give the work dir of a run.'
        )
    chain = lineage(jobs)
    for job, stop in zip(chain, stops_of(chain)):
        if not job.start < iteration <= stop:
            continue
        if job.history is None:
            raise ConfigError(
                f'iteration {iteration} was in {job.folder}, which has no training '
                'history. Only an Omni train loop of 0.3 or later writes one.'
            )
        for stretch in job.history.stretches():
            if 0 <= iteration - stretch.first < len(stretch.draws):
                return job.history, stretch
    raise ConfigError(
        f'{folder} has no record of iteration {iteration}. It has those from '
        f'{chain[0].start + 1} to {chain[-1].finished}, counted from 1 as in the log. '
        'A running job writes them at least every 100 iterations.'
    )


class Batch(NamedTuple):
    """A batch of a step. ``loaded`` is ``None`` if it cannot be loaded again."""

    step: int
    sources: Sequence[str]
    loaded: Loaded | None


class Replay:
    """Loads recorded iterations with a started Runner.

    Attributes:
        obstacles: By source, why its batches cannot be loaded again.
    """

    def __init__(self, runner: Runner, history: TrainHistory, stretch: Stretch) -> None:
        self._header, self._stretch = history.header, stretch
        self._combination = COMBINATIONS[history.header.combine]
        loop = runner.train_loop
        # Hooks may switch pipelines. Each has seen the start of the first epoch.
        loop.loader.apply_changes()
        if stretch.epoch:
            hooks = [hook for hook in runner.hooks if not isinstance(hook, TakeOver)]
            loop.repeat_epochs(
                range(1, stretch.epoch + 1), dict(before_train_epoch=hooks)
            )
        self._sources = loop.loader.plan.sources
        self._names = list(self._header.pass_lengths)
        with error_context("the config is not the run's"):
            check_keys('source', self._names, self._sources)
        reasons = {name: self._obstacle(name) for name in self._names}
        self.obstacles = {name: reason for name, reason in reasons.items() if reason}

    def _obstacle(self, name: str) -> str | None:
        source, header = self._sources[name], self._header
        if not (isinstance(source, IndexedSource) and header.pass_lengths[name]):
            return 'it is a stream, which picks its own rows'
        if name in header.presharded and header.ranks > 1:
            return 'each rank holds its own part of it'
        if source.make_loader is None and header.ranks > 1:
            return 'its loader is built outside the config, for one rank'
        return None

    def sources_in(self, iteration: int) -> list[str]:
        """List the sources of one of the stretch's iterations."""
        recorded = self._stretch.draws[iteration - self._stretch.first]
        return list(dict.fromkeys(self._names[place] for place, _ in recorded))

    def batches(self, iteration: int, rank: int) -> Iterator[Batch]:
        """Yield the batches of one of the stretch's iterations, in their order."""
        recorded = self._stretch.draws[iteration - self._stretch.first]
        draws = [(self._names[place], number) for place, number in recorded]
        together = self._combination.collates_together
        for place, group in enumerate([draws] if together else [[d] for d in draws]):
            names = [name for name, _ in group]
            loaded = None
            if self.obstacles.keys().isdisjoint(names):
                with pretend_ranks(self._header.ranks, rank):
                    loaded = load_draws([self._draw(*one, rank) for one in group])
            yield Batch(0 if self._combination.joint else place, names, loaded)

    def _draw(self, name: str, number: int, rank: int) -> tuple[IndexedSource, Draw]:
        source, length = self._sources[name], self._header.pass_lengths[name] or 1
        source = replace(
            source.with_seed(source.seed),
            ranks=(rank, self._header.ranks),
            pass_length=length,
        )
        return source, next(SamplerOrder(source).passes(*divmod(number, length)))

    def unconfirmed(self, iteration: int) -> set[str]:
        """Compare with the checksums, and return the sources whose pixels differ.

        Refuse a config that gives other rows or files.
        """
        wanted = set(self.sources_in(iteration))
        differing: set[str] = set()
        for at, marks in self._stretch.marks.items():
            if wanted.isdisjoint(self.sources_in(at)):
                continue
            wanted.difference_update(self.sources_in(at))
            steps = itertools.groupby(self.batches(at, 0), lambda batch: batch.step)
            for (files, pixels), (_, group) in zip(marks, steps):
                loads = [batch.loaded for batch in group]
                if None in loads:
                    continue
                step = Step.joining([loaded.step for loaded in loads if loaded])
                now = mark_of(step)
                if now[0] != files:
                    raise ConfigError(
                        f'the config now gives other rows of {step.describe()} than '
                        f'iteration {at} had. Its data, sampler or batch size has '
                        "changed. Give the config in the job's log folder, "
                        'vis_data/config.py, with the data as it was.'
                    )
                differing.update(step.sources if now[1] != pixels else ())
        return differing


def replay(
    cfg: Config,
    page: Page,
    folder: Path,
    iteration: int,
    ranks: Sequence[int] | None,
    progress: Progress,
) -> None:
    """Fill ``page`` with the batches of an iteration, on these ``ranks`` or on all."""
    history, stretch = find_stretch(folder, iteration)
    every = range(history.header.ranks)
    check_keys('rank', ranks or (), every)
    task = progress.add_task('Loading the batches', total=len(ranks or every))

    def fill(runner: Runner) -> None:
        batches = Replay(runner, history, stretch)
        _add_doubts(page, runner, batches, iteration)
        drawers = {part.name: SampleDrawer(runner, part) for part in sources_of(runner)}
        room = _MOST_PICTURES // len(ranks or every)
        for rank in ranks or every:
            section = page.section(f'Rank {rank}')
            section.notes += _losses_at(history, iteration, rank)
            with ExitStack() as stack:
                for drawer in drawers.values():
                    stack.enter_context(drawer.loading())
                of_rank = list(batches.batches(iteration, rank))
            for batch in of_rank:
                if batch.loaded is not None:
                    loop = runner.train_loop
                    seed_everything(loop.seed_of_step(iteration - 1, batch.step, rank))
                    most = max(room // len(of_rank), 1)
                    gallery = _gallery(batch, batch.loaded, drawers, most)
                    section.galleries.append(gallery)
            progress.advance(task)
        if any(_is_partly_drawn(g) for one in page.sections for g in one.galleries):
            page.notes.append('Not all samples are drawn. --rank leaves room for more.')

    with _in_folder(history.header.folder), trial_config(cfg) as trial:
        _keep_only_training(trial, history.header.seed)
        runner = build_runner(trial)
        with overriding(runner.model, init_weights=lambda: None):
            TakeOver(fill).run(runner)


@contextmanager
def _in_folder(folder: str) -> Iterator[None]:
    """Work from the folder that the run started in, if this machine has it."""
    before = os.getcwd()
    os.chdir(folder if os.path.isdir(folder) else before)
    try:
        yield
    finally:
        os.chdir(before)


def _is_partly_drawn(gallery: Gallery) -> bool:
    return {picture.url is None for picture in gallery.pictures} == {True, False}


def _keep_only_training(cfg: Config, seed: int) -> None:
    """Give ``cfg`` the run's seed, and spare it the weights and the sets."""
    cfg.randomness = {**(cfg.get('randomness') or {}), 'seed': seed}
    cfg.load_from = None
    disable_validation(cfg)


def _add_doubts(page: Page, runner: Runner, batches: Replay, iteration: int) -> None:
    differing = batches.unconfirmed(iteration)
    sources = runner.train_loop.loader.plan.sources
    for name in batches.sources_in(iteration):
        caches = [
            type_name(t)
            for t in transforms_of(sources[name].dataset)
            if caches_samples(t)
        ]
        if name in batches.obstacles:
            page.warnings.append(
                f'The batch of source {name!r} cannot be loaded again: '
                f'{batches.obstacles[name]}.'
            )
        elif caches:
            page.warnings.append(
                f'The rows of source {name!r} are right, but the pictures are not: '
                f'{caches[0]} mixes in samples that its worker had loaded before.'
            )
        elif name in differing:
            page.warnings.append(
                f'The rows of source {name!r} are right, but a batch nearby now has '
                'other pixels. Its pipeline, its files or an image library has '
                'changed, or a transform draws from a generator of its own.'
            )


def _losses_at(history: TrainHistory, iteration: int, rank: int) -> Iterator[str]:
    for stretch in history.stretches(rank):
        for name, (_, highest, at) in stretch.losses.items():
            if at == iteration:
                loss = 'not finite' if highest is None else f'{highest:.4g}'
                yield f'The loss of {name!r} was {loss}.'


def _gallery(
    batch: Batch, loaded: Loaded, drawers: Mapping[Any, SampleDrawer], most: int
) -> Gallery:
    step, first = loaded.step, drawers[batch.sources[0]]
    rows = [
        (name, row) for name, of in zip(step.sources, step.rows) for row in of or ()
    ]
    images = first.images(loaded) or [(None, None)] * len(rows)
    pictures = []
    for number, ((name, row), (image, sample)) in enumerate(zip(rows, images)):
        url, caption = drawers[name].picture(image, sample, row, draws=number < most)
        origin = [f'source {name!r}'] * (len(step.sources) > 1)
        is_sound = not loaded.samples or is_finite(loaded.samples[number])
        fault = [] if is_sound else [NOT_FINITE]
        pictures.append(Picture(url, [*origin, *caption, *fault]))
    swaps = [
        f'Row {row} failed, and another took its place: {e}'
        for _, row, e in loaded.failures
    ]
    names = ' and '.join(map(repr, dict.fromkeys(batch.sources)))
    return Gallery(
        f'Step {batch.step + 1}: source {names}', pictures, [*first.notes, *swaps]
    )
