"""An evaluation set: its samples, and the way that they are scored."""

from __future__ import annotations

import copy
import inspect
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger
from mmengine.runner import Runner

from ..labels.building import BuiltDataset
from ..labels.scoring import Scoring
from ..loading.passes import SharedPools
from ..loading.prefetch import DevicePrefetcher
from ..sources.parse import EVALUATION, parse_source
from ..sources.set_entries import title_of
from ..sources.source import IndexedSource, Source
from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.formats import format_of
from ..utils.errors import ConfigError, error_context
from ..utils.settings import Settings
from .shard import EvalShard

_pools: WeakKeyDictionary[Runner, SharedPools] = WeakKeyDictionary()


def build_source(name: str | None, dataloader: object, main: object = None) -> Source:
    """Build a set's source from a loader, or a dict with defaults from ``main``."""
    source = parse_source(name or 'main', dataloader, EVALUATION, 0, main)
    outer = source.loader
    if isinstance(outer, DevicePrefetcher):
        inner = build_source(name, outer.loader)
        if isinstance(inner, IndexedSource):  # its padding can be removed
            return replace(inner, device=outer.device)
    return source


def build_evaluator(
    runner: Runner, evaluator: object, fresh: bool = False
) -> Evaluator:
    """Build an evaluator. With ``fresh``, it gets copies of any metric objects."""
    if isinstance(evaluator, list):
        for number, metric in enumerate(evaluator):
            if metric in evaluator[:number]:
                raise ConfigError(
                    f'the metric {metric!r} is listed twice, which puts two results '
                    'under one key. Remove one, or give it a prefix.'
                )
    evaluator = copy.deepcopy(evaluator) if fresh else evaluator
    if not isinstance(evaluator, (Evaluator, dict, list)):
        evaluator = [evaluator]  # a metric object
    return runner.build_evaluator(evaluator)


def find_method(source: Source, name: str) -> Any:
    """Return the dataset's method ``name``, or else the loader's, or ``None``."""
    found = (getattr(owner, name, None) for owner in (source.dataset, source.loader))
    return next(filter(callable, found), None)


class EvalSet:
    """Samples to score, with an evaluator or with the dataset's own ``evaluate``.

    Args:
        runner: The Runner, whose sets share their workers.
        name: Prefixes its metrics; ``None`` for the stock set.
        source: The set's samples.
        evaluator: A built evaluator, or ``None``.
        eval_kwargs: Arguments of the dataset's ``evaluate``.
        built: The set's dataset, with the map from its labels to the model's.
        has_own_evaluator: Whether ``evaluator`` is this set's, and no copy of main's.

    Attributes:
        metainfo: Names the model's outputs, for whatever draws them.
    """

    def __init__(
        self,
        runner: Runner,
        name: str | None,
        source: Source,
        evaluator: Evaluator | None,
        eval_kwargs: Settings | None = None,
        built: BuiltDataset | None = None,
        has_own_evaluator: bool = True,
    ) -> None:
        self.name = name
        self.source = source
        self.evaluator = evaluator
        self.built = built = built or BuiltDataset(source.dataset)
        self.metainfo = getattr(source.dataset, 'metainfo', None)
        self._scoring: Scoring | None = None
        with error_context(title_of(name)):
            self.shard = EvalShard(source, _pools.setdefault(runner, SharedPools()))
            if (class_map := built.class_map) is not None:
                self.metainfo = class_map.metainfo_of(source.dataset)
                if class_map.labelled:
                    metrics = evaluator.metrics if evaluator else []
                    self._scoring = Scoring(
                        built, class_map, metrics, has_own_evaluator
                    )
            if evaluator is None:
                self._bind_evaluate_method(dict(eval_kwargs or {}))
            elif eval_kwargs:
                raise ConfigError(
                    f"{dict(eval_kwargs)} would go to a dataset's own evaluate(), but "
                    'an evaluator scores this set. Remove it, or check its spelling.'
                )
            self.describe_to_evaluator()
            if self._scoring is not None:
                self._scoring.fit_metrics()

    def describe_to_evaluator(self) -> None:
        """Give the metrics the metainfo of the classes in which they score."""
        metainfo = self._scoring.metainfo if self._scoring else self.metainfo
        if self.evaluator is not None and metainfo is not None:
            for leaf in leaves(self.source.dataset):
                format_of(leaf).before_scoring(leaf)
            self.evaluator.dataset_meta = copy.copy(metainfo)  # mmpose's may change it

    def _bind_evaluate_method(self, eval_kwargs: dict[str, Any]) -> None:
        method = find_method(self.source, 'evaluate')
        if method is None:
            raise ConfigError(
                'nothing can score it. Give an evaluator, or give its dataset an '
                'evaluate(results) method.'
            )
        signature = inspect.signature(method)
        if 'logger' in signature.parameters:
            eval_kwargs.setdefault('logger', MMLogger.get_current_instance())
        signature.bind([], **eval_kwargs)  # fail now, and not after the first epoch
        self.score = lambda results: method(results, **eval_kwargs)

    def for_model(self, batch: object) -> object:
        """Return ``batch`` with the labels that the model was trained on."""
        return self.built.for_model(batch) if self.built.for_model else batch

    def for_metric(self, outputs: object) -> Any:
        """Convert the predictions, and their ground truth, to this set's classes."""
        convert = self._scoring.for_metric if self._scoring else None
        with error_context(title_of(self.name)):
            return convert(outputs) if convert else outputs

    def being_scored(self) -> AbstractContextManager[None]:
        """Return a context in which the metrics are fitted to this set's classes."""
        return self._scoring.applied() if self._scoring else nullcontext()

    @property
    def prefix(self) -> str:
        return '' if self.name is None else f'{self.name}/'

    def key_families(self) -> set[tuple[str, str]]:
        """Return a (prefix, class name) pair for each metric or scoring method.

        Equal pairs report equal keys.
        """
        if self.evaluator is None:
            scorer = find_method(self.source, 'evaluate')
            return {(self.prefix, getattr(scorer, '__qualname__', 'evaluate'))}
        return key_families(self.evaluator, self.prefix)


def key_families(evaluator: Evaluator, prefix: str = '') -> set[tuple[str, str]]:
    """Return a (prefix, class name) pair for each metric of ``evaluator``."""
    families = set()
    for metric in evaluator.metrics:
        metric_prefix = getattr(metric, 'prefix', None)
        families.add(
            (
                f'{prefix}{metric_prefix}/' if metric_prefix else prefix,
                type(metric).__name__,
            )
        )
    return families
