"""Joins the rules to training, and to the loss of an evaluation set."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from mmengine.dataset import BaseDataset
from mmengine.runner import Runner
from torch import nn

from ..compat.runner import checkpoint_to_load
from ..extension import LOSS_ADAPTERS, ContextFactory, LoopExtension, LossAdapter
from ..labels.building import BuiltDataset
from ..labels.classes_hook import ClassesHook
from ..mixing.base import Mix
from ..sources.routes import model_for, routes_of
from ..sources.train_spec import TrainSpec
from ..toolboxes.common.datasets import leaves
from ..utils.context import current_source, row_sources
from ..utils.errors import error_context
from ..utils.patching import overriding
from .batch import BatchGaps, Gaps
from .gaps import Finding, check_rules, gaps_of, refusal
from .intercept import applying_rules, reading_gaps
from .masks import RowsWithBoxMasks
from .rules import Needs
from .tables import heads_of

#: The values of ``Mix.combine`` under which the model takes its batches apart itself.
_OPAQUE = ('tuple', 'dict')
#: A sampler may vary the sources' rows in a mixed batch without end.
_MOST_BATCHES_KEPT = 1024


class PartialLabels(LossAdapter):
    """Changes the losses of a model whose datasets have gaps, and of no other."""

    def loop_extension(self, runner: Runner) -> LoopExtension:
        return _Training(runner)

    def for_set(self, model: nn.Module, built: BuiltDataset) -> ContextFactory:
        heads = list(heads_of(model))
        gaps = gaps_of(built.dataset, built.class_map, heads)
        if gaps:
            finding = Finding('the set of compute_loss', gaps, built.class_map)
            check_rules(
                model, heads, [finding], Needs([gaps], [built.class_map], trains=False)
            )
        batch = BatchGaps([gaps]) if gaps else None

        @contextmanager
        def context() -> Iterator[None]:
            with (
                reading_gaps(lambda: batch),
                applying_rules(model, heads if gaps else ()),
            ):
                yield

        return context


class _Training(LoopExtension):
    """Keeps the rules in the model for as long as the train loop runs."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._gaps: dict[str, Gaps] = {}
        self._batches: dict[tuple[str, ...], BatchGaps | None] = {}

    def on_build(self, spec: TrainSpec, mix: Mix) -> None:
        self._combine = mix.combine

    def on_loaded(self, cleanup: ExitStack) -> None:
        routes, names = routes_of(self._runner.model), self._runner.train_loop.datasets
        for task in routes.tasks:
            sources = [name for name in names if routes.task_of(name) == task]
            if sources:
                self._fit_task(sources, cleanup)
        if any(self._gaps.values()):
            cleanup.enter_context(reading_gaps(self._current_batch))

    def _fit_task(self, sources: Sequence[str], cleanup: ExitStack) -> None:
        runner = self._runner
        model = model_for(runner.model, sources[0])
        heads, datasets = list(heads_of(model)), runner.train_loop.datasets
        by_source = ClassesHook.of(runner).classes.source_maps
        findings = []
        for name in sources:
            title, class_map = f'source {name!r}', by_source.get(name)
            with error_context(title):
                self._gaps[name] = gaps_of(datasets[name], class_map, heads)
            findings.append(Finding(title, self._gaps[name], class_map))
        gaps = [finding.gaps for finding in findings]
        if not any(gaps):
            return

        if self._combine in _OPAQUE:
            raise refusal(
                findings,
                f'under combine={self._combine!r} a loss does not know its source.',
                "use combine='concat' or 'sum'",
            )
        is_mixed = self._combine == 'concat' and any(one != gaps[0] for one in gaps)
        needs = Needs(gaps, [one.class_map for one in findings], is_mixed)
        routes = routes_of(runner.model)
        task = routes.tasks[routes.task_of(sources[0])]
        is_loaded = checkpoint_to_load(runner) or task.load_from or runner.iter
        check_rules(model, heads, findings, needs, [''] if is_loaded else routes.shared)
        cleanup.enter_context(applying_rules(model, heads))
        for name in sources:
            for leaf in leaves(datasets[name]) if self._gaps[name].lacks_masks else ():
                if isinstance(leaf, BaseDataset):
                    rows = RowsWithBoxMasks(leaf)
                    cleanup.enter_context(overriding(leaf, get_data_info=rows))
        lines = (f'\n- {one.title} {one.describe()}' for one in findings if one.gaps)
        runner.logger.info(
            'Partial labels: the loss leaves out what a source could not have seen.'
            + ''.join(lines)
        )

    def _current_batch(self) -> BatchGaps | None:
        source = current_source()
        names = tuple(row_sources()) if source is None else (source,)
        if names not in self._batches:
            if len(self._batches) >= _MOST_BATCHES_KEPT:
                self._batches.clear()
            gaps = [self._gaps.get(name, Gaps()) for name in names]
            self._batches[names] = BatchGaps(gaps) if any(gaps) else None
        return self._batches[names]


def register_partial_labels() -> None:
    """Make every run of an Omni loop ask this plugin."""
    LOSS_ADAPTERS.append(PartialLabels())
