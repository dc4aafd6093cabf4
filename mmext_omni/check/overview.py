"""Checks a config before its run, and fills the page that shows what it will do."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mmengine.config import Config
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner
from rich.progress import Progress, TaskID

from ..loading.source_key import tag_batch
from ..mixing.combine import Step
from ..preview import preview_schedule
from ..sources.source import IndexedSource
from ..utils.errors import ConfigError, describe_error_briefly, error_context, list_some
from .broken import add_broken
from .classes import add_classes
from .datasets import Part, sets_of, sources_of
from .overlap import add_overlap
from .page import Gallery, Page, Picture, Table, data_url
from .pictures import SampleDrawer
from .problems import FurtherProblems, add_problem
from .start import CannotCheck, TakeOver, build_runner, logged_warnings, trial_config
from .steps import ROWS_TRIED, add_pulls, try_set, try_step

#: Without ``full``, the seconds for counting classes, and for seeking shared images.
_SECONDS = 12
#: After these, no further step or batch goes through the model, without ``full``.
_SECONDS_FOR_STEPS, _SECONDS_FOR_SETS = 20, 5
#: The pictures of a page are shared among its sources and sets, within these bounds.
_PICTURES, _FEWEST_PICTURES, _MOST_PICTURES = 48, 2, 8


@dataclass(frozen=True)
class Options:
    """The flags of ``omni-check`` that shape an overview."""

    full: bool = False
    near_copies: bool = False
    samples: int | None = None
    ngpus: int = 1


def overview(cfg: Config, page: Page, options: Options, progress: Progress) -> None:
    """Fill ``page`` with what the run of ``cfg`` will train on, or its mistakes."""
    with trial_config(cfg) as trial:
        hook = TakeOver(_Overview(trial, page, options, progress).fill)
        progress.add_task('Building the run', total=None)
        try:
            hook.run(build_runner(trial))
        except Exception as error:
            if hook.has_begun or isinstance(error, CannotCheck):
                raise
            add_problem(page, error)
            FurtherProblems(trial, page).find()


class _Overview:
    def __init__(
        self, cfg: Config, page: Page, options: Options, progress: Progress
    ) -> None:
        self._cfg, self._page, self._options = cfg, page, options
        self._progress = progress
        #: By source, the seconds that one of its samples takes to load.
        self._seconds: dict[Part, float] = {}
        self._failed: set[Part] = set()

    def fill(self, runner: Runner) -> None:
        """Run every check. Training has accepted the config."""
        self._runner, page, options = runner, self._page, self._options
        self._sources = sources = sources_of(runner)
        sets = [*sets_of(runner, 'val'), *self._test_sets()]
        parts = [*sources, *sets]
        page.warnings += logged_warnings(runner)
        self._add_samples(parts)
        self._begin('Counting classes')
        add_classes(page, parts, None if options.full else _SECONDS)
        self._begin('Seeking shared images')
        is_thorough = options.full or options.near_copies
        add_overlap(
            page, sources, sets, None if is_thorough else _SECONDS, options.near_copies
        )
        self._begin('Following the schedule')
        self._add_mix()
        self._add_steps(sets)
        if options.full:
            rows = sum(
                len(p.source.dataset)
                for p in parts
                if isinstance(p.source, IndexedSource)
            )
            task = self._begin('Reading every sample', rows)
            add_broken(page, parts, lambda count: self._progress.advance(task, count))
        else:
            page.notes.append(
                'Only the samples on the page were loaded. --full reads them all.'
            )

    def _begin(self, description: str, total: int | None = None) -> TaskID:
        for task in self._progress.task_ids:
            self._progress.remove_task(task)
        return self._progress.add_task(description, total=total)

    def _each(self, description: str, parts: Sequence[Part]) -> Iterator[Part]:
        task = self._begin(description, len(parts))
        for part in parts:
            if part not in self._failed:
                yield part
            self._progress.advance(task)

    def _in_time(
        self, description: str, parts: Sequence[Part], seconds: float, least: int
    ) -> Iterator[Part]:
        """Yield the ``least`` first of ``parts``, and more while ``seconds`` last."""
        end, left_out = time.monotonic() + seconds, []
        for number, part in enumerate(self._each(description, parts)):
            if self._options.full or number < least or time.monotonic() < end:
                yield part
            else:
                left_out.append(part.title)
        if left_out:
            self._page.notes.append(
                f'To save time, the model was not tried on {list_some(left_out)}. '
                '--full tries it on all.'
            )

    @contextmanager
    def _trying(self, part: Part) -> Iterator[None]:
        """Note an error as one that training would meet, and go on without ``part``."""
        try:
            with error_context(part.title):
                yield
        except ConfigError as error:
            self._failed.add(part)
            # Training never reads a test set.
            is_harmless = part.kind == 'test set'
            findings = self._page.warnings if is_harmless else self._page.problems
            # A loader's error calls every dataset a source.
            findings.append(re.sub(r"SampleError: source '.*?', ", '', str(error)))

    def _test_sets(self) -> list[Part]:
        cfg = self._cfg
        if cfg.get('test_cfg') is None:
            return []
        is_the_same = cfg.test_dataloader == cfg.get('val_dataloader') and (
            cfg.test_cfg.get('sources') in (None, cfg.val_cfg.get('sources'))
        )
        try:
            return [] if is_the_same else sets_of(self._runner, 'test')
        except Exception as error:  # training never builds them
            self._page.warnings.append(
                f'The test sets cannot be built: {describe_error_briefly(error)}'
            )
            return []

    def _add_samples(self, parts: Sequence[Part]) -> None:
        section = self._page.section('Samples')
        share = min(max(_PICTURES // len(parts), _FEWEST_PICTURES), _MOST_PICTURES)
        for part in self._each('Drawing samples', parts):
            with self._trying(part):
                section.galleries.append(
                    self._gallery(part, self._options.samples or share)
                )

    def _gallery(self, part: Part, count: int) -> Gallery:
        drawer, rows = SampleDrawer(self._runner, part), part.first_rows(count)
        # A set's images may differ in size, and no batch augmentation joins them.
        groups = [[row] for row in rows] if rows and part.eval_set else [rows]
        pictures = []
        for group in groups:
            with drawer.loading():
                start = time.perf_counter()
                loaded = part.load(group)
                seconds = time.perf_counter() - start
            images = drawer.images(loaded)
            self._seconds[part] = seconds / max(len(group or images), 1)
            for number, (image, sample) in enumerate(images[:count]):
                pictures.append(drawer.picture(image, sample, group and group[number]))
            self._page.warnings += [
                f'{part.title} swaps its broken row {row} for another: {error}'
                for _, row, error in loaded.failures
            ]
        return Gallery(part.title, pictures, drawer.notes)

    def _add_mix(self) -> None:
        from ..preview import plot  # matplotlib is slow to import

        section = self._page.section('The mix and the schedule')
        ngpus = self._options.ngpus
        sizes = {p.source.name: p.source.rows for p in self._sources if p.source.rows}
        try:
            schedule = preview_schedule(self._cfg, dataset_size=sizes, ngpus=ngpus)
        except ConfigError as error:
            self._page.warnings.append(
                f'The schedule on {ngpus} GPU(s) cannot be followed: {error}'
            )
            return
        rows = []
        for part, summary, origin in zip(
            self._sources, schedule.sources, schedule.origins
        ):
            _, size, batch, share, passes = summary
            seconds = self._seconds.get(part, 0) * (batch or 0) or None
            values = size, batch, share, passes, seconds
            forms = ',', '', '.1%', ',.2f', '.3f'
            cells = ('?' if v is None else format(v, f) for v, f in zip(values, forms))
            rows.append([origin.source, *cells, origin.dataset])
        headings = (
            'source',
            'rows',
            'batch size',
            'share of steps',
            'passes',
            'seconds to\nload a batch',
            'dataset',
        )
        note = 'The time is that of one worker on this machine, from the samples above.'
        section.notes += [
            f'{len(schedule):,} iterations on {ngpus} GPU(s), as --ngpus says.',
            *schedule.notes,
        ]
        section.tables.append(Table('', headings, rows, [note]))
        path = Path(self._cfg.work_dir, 'lr.png')
        plot.draw([schedule], path=path, title='')
        url = data_url('image/png', path.read_bytes())
        section.plots.append(Picture(url, ['The learning rate']))

    def _add_steps(self, sets: Sequence[Part]) -> None:
        runner, pulls = self._runner, {}
        if isinstance(runner.optim_wrapper, OptimWrapperDict):
            self._page.notes.append(
                'With several optimizers, no training step is tried.'
            )
        elif runner.train_loop.loader.plan.mix.combine in ('tuple', 'dict'):
            self._try_joint_step()
        else:
            sources, seconds = self._sources, _SECONDS_FOR_STEPS
            for part in self._in_time('Training a step', sources, seconds, 2):
                with self._trying(part):
                    pulls[part] = try_step(runner, self._step_of(part))
        if pulls:
            add_pulls(self._page, pulls)
        for part in self._in_time('Predicting a batch', sets, _SECONDS_FOR_SETS, 1):
            with self._trying(part):
                count = min(part.source.batch_size or 1, ROWS_TRIED)
                try_set(runner, part, part.load(part.first_rows(count)).batch)

    def _step_of(self, part: Part) -> Step:
        count = min(part.source.batch_size or 1, ROWS_TRIED)
        step = part.load(part.first_rows(count)).step
        if (key := self._runner.train_loop.loader.source_key) is None:
            return step
        combination = self._runner.train_loop.loader.plan.combination
        name, rows = part.source.name, step.rows[0] or ()
        tag = [name] * len(rows) if combination.collates_together else name
        return step._replace(batches=[tag_batch(step.batches[0], key, tag)])

    def _try_joint_step(self) -> None:
        self._page.notes.append(
            'The model takes all sources at once, so they have no loss each.'
        )
        if self._failed.isdisjoint(self._sources):
            with self._trying(self._sources[0]):
                steps = [self._step_of(part) for part in self._sources]
                try_step(self._runner, Step.joining(steps))
