"""The sources and sets of a started run, in one form, and walks over their rows."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.runner import Runner

from ..compat.rows import stored_row
from ..evaluation.eval_hook import OmniEvalHook
from ..evaluation.sets import EvalSet
from ..labels.classes_hook import ClassesHook
from ..labels.matching import ClassMap
from ..loading.reader import Failure, Reader
from ..loading.stream import Stream
from ..mixing.combine import Step
from ..planning.cursor import Position
from ..planning.order import Draw, SamplerOrder
from ..sources.routes import routes_of
from ..sources.source import IndexedSource, Source
from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.metainfo import metainfo_of

#: So many rows of a dataset are read, however long they take.
_LEAST_ROWS = 16


@dataclass(frozen=True, eq=False)
class Part:
    """A source or a set.

    Args:
        kind: ``'source'``, ``'validation set'`` or ``'test set'``.
        name: ``None`` for a stage's main set.
        task, scope: The task that it goes to, and that task's toolbox.
    """

    kind: str
    name: str | None
    source: Source
    class_map: ClassMap | None
    task: str
    scope: str | None
    eval_set: EvalSet | None = None

    @property
    def title(self) -> str:
        """The words by which the page refers to it."""
        return f'{self.kind} {self.name!r}' if self.name else f'the main {self.kind}'

    @property
    def heading(self) -> str:
        """Its name, for a table's column."""
        return f'{self.name or "main"}\n{self.kind}'

    @property
    def metainfo(self) -> dict[str, Any]:
        """Names its samples' labels. A coarse label has the dataset's own name."""
        if self.class_map is None:
            return metainfo_of(self.source.dataset)
        metainfo = self.class_map.metainfo_of(self.source.dataset)
        classes = self.class_map.classes
        if palette := classes.describe(classes.main.metainfo).get('palette'):
            metainfo['palette'] = palette  # so that a class has one colour on the page
        if coarse := self.class_map.coarse_names:
            names = enumerate(metainfo['classes'])
            metainfo['classes'] = tuple(coarse.get(n, name) for n, name in names)
        return metainfo

    @property
    def stored_datasets(self) -> list[BaseDataset]:
        """Its datasets whose rows can be read without loading their images."""
        return [
            one for one in leaves(self.source.dataset) if isinstance(one, BaseDataset)
        ]

    def first_rows(self, count: int) -> list[Any] | None:
        """Return the first rows of a source's order, or some from all over a set."""
        if not isinstance(source := self.source, IndexedSource):
            return None
        size = len(source.dataset)
        if self.eval_set is not None:
            return sorted({number * size // count for number in range(count)})
        draws = SamplerOrder(source.with_seed(source.seed)).passes(0, 0)
        rows: list[Any] = []
        while len(rows) < min(count, size):
            rows += next(draws).rows or ()
        return rows[: min(count, size)]

    def load(self, rows: list[Any] | None) -> Loaded:
        """Load ``rows`` as one batch or, for ``None``, a stream's first batch."""
        source = self.source
        if isinstance(source, IndexedSource):
            loaded = load_draws([(source, Draw(source.name, rows=rows))])
        elif self.eval_set is not None:
            batch = next(iter(self.eval_set.shard))
            self.eval_set.shard.close()
            loaded = Loaded(Step([source.name], [None], [batch]))
        else:
            stream = Stream(source)
            batch, _ = stream.read(Position(), source.seed)
            stream.close()
            loaded = Loaded(Step([source.name], [None], [batch]))
        if self.eval_set is None:
            return loaded
        batch = self.eval_set.for_model(loaded.batch)
        return Loaded(loaded.step._replace(batches=[batch]), loaded.samples)


@dataclass(frozen=True)
class Loaded:
    """One batch, with its ``samples`` from before they were collated, if it had any."""

    step: Step
    samples: list[Any] | None = None
    failures: tuple[Failure, ...] = ()

    @property
    def batch(self) -> Any:
        return self.step.batches[0]


def load_draws(draws: list[tuple[IndexedSource, Draw]]) -> Loaded:
    """Load the draws that make one batch, exactly as a worker does."""
    failures: list[Failure] = []
    by_draw = [Reader(source).read(draw, failures) for source, draw in draws]
    samples = by_draw[0] if len(draws) == 1 else [s for some in by_draw for s in some]
    batch = Reader(draws[0][0]).collate(draws[0][1], samples)
    step = Step([d.source for _, d in draws], [d.rows for _, d in draws], [batch])
    return Loaded(step, samples if isinstance(samples, list) else None, tuple(failures))


def sources_of(runner: Runner) -> list[Part]:
    """Return the training sources."""
    maps = ClassesHook.of(runner).classes.source_maps
    return [
        Part('source', name, source, maps.get(name), *_task_and_scope(runner, name))
        for name, source in runner.train_loop.loader.plan.sources.items()
    ]


def sets_of(runner: Runner, stage: str) -> list[Part]:
    """Return the sets of ``'val'``, with those of hooks, or the sets of ``'test'``."""
    sets = list(getattr(getattr(runner, f'{stage}_loop'), 'sets', ()))
    for hook in runner.hooks if stage == 'val' else ():
        if isinstance(hook, OmniEvalHook):
            sets += hook.own_sets
    kind = 'validation set' if stage == 'val' else 'test set'
    return [
        Part(
            kind,
            one.name,
            one.source,
            one.built.class_map,
            *_task_and_scope(runner, one.name),
            one,
        )
        for one in sets
    ]


def _task_and_scope(runner: Runner, name: str | None) -> tuple[str, str | None]:
    routes = routes_of(runner.model)
    task = routes.task_of(name)
    return task, routes.tasks[task].scope or runner.cfg.get('default_scope')


def row_of(dataset: BaseDataset, row: int) -> dict[str, Any]:
    """Return a row's annotations, which must not be changed."""
    return stored_row(dataset, row) or dataset.get_data_info(row)


class Budget:
    """Shares some seconds among several walks. With ``None``, each goes to its end."""

    def __init__(self, seconds: float | None, walks: int) -> None:
        self._end = time.monotonic() + (math.inf if seconds is None else seconds)
        self._walks_left = walks

    def rows(self, size: int) -> Iterator[int]:
        """Yield the rows of one dataset, spread evenly, while its share lasts."""
        now = time.monotonic()
        end = now + (self._end - now) / max(self._walks_left, 1)
        self._walks_left -= 1
        # A stride near the golden section leaves no large gap, wherever the walk stops.
        stride = next(
            n for n in range(int(size * 0.618), size + 2) if math.gcd(n, size) == 1
        )
        for number in range(size):
            if number >= _LEAST_ROWS and time.monotonic() > end:
                return
            yield number * stride % size
