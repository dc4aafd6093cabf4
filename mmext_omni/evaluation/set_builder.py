"""Builds evaluation sets from the entries of a loop's ``sources``, or of a hook."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

from mmengine.evaluator import Evaluator
from mmengine.model import BaseTTAModel
from mmengine.registry import DefaultScope
from mmengine.runner import Runner

from ..compat.modules import unwrapped
from ..compat.runner import given_dataloader
from ..labels.building import BuiltDataset
from ..labels.config import describe_set
from ..labels.run import RunClasses
from ..sources.annotations import retarget_evaluator
from ..sources.config_files import read_for
from ..sources.like import LIKE
from ..sources.parse import EVALUATION, check_dataloader_dict, is_dataloader_dict
from ..sources.pipeline_sync import has_pipelines_of
from ..sources.routes import routes_of
from ..sources.set_entries import SetLikeResolver, title_of, with_label_keys
from ..sources.source import Source
from ..toolboxes.common.datasets import leaves, with_leaves
from ..toolboxes.common.pipelines import augments_at_test_time
from ..utils.errors import ConfigError, error_context
from ..utils.settings import Settings, get_setting, keys_in
from .output_paths import with_own_outputs
from .sets import EvalSet, build_evaluator, build_source, find_method


class SetBuilder:
    """Builds the main evaluation set, and the named sets beside it.

    Args:
        runner: The Runner.
        stage: ``'val'`` or ``'test'``: what ``like`` takes from a config file.
        main: The main set's ``dataloader`` and ``evaluator``, as they were given.
        others: The entries that ``like`` may name.
        classes: The classes of the run's tasks.
    """

    def __init__(
        self,
        runner: Runner,
        stage: str,
        main: Settings,
        others: Settings,
        classes: RunClasses,
    ) -> None:
        self._runner = runner
        self._main = main
        self._others = others
        self._like_resolver = SetLikeResolver(
            main, others, partial(read_for, runner), stage
        )
        self._routes = routes_of(runner.model)
        self._stage = stage
        self._classes = classes

    def build_main(self) -> EvalSet:
        """Build the main set: that of the Runner's own dataloader and evaluator."""
        with error_context(title_of(None)):
            entry = with_label_keys(self._main)
            source, built = self._build_source(None, entry, self._stage, is_main=True)
            evaluator = build_evaluator(self._runner, entry['evaluator'])
        return EvalSet(self._runner, None, source, evaluator, built=built)

    def build_others(self) -> list[EvalSet]:
        """Build a set for each entry of ``others``, and return them in that order."""

        def precedence(name: str) -> tuple[bool, bool]:
            """Sort first the sets from which a task may have to take its classes."""
            has_labels = get_setting(self._others[name], 'labels') is not None
            return has_labels, name not in self._routes.tasks

        order = sorted(self._others, key=precedence)
        built = {name: self.build(name, self._others[name]) for name in order}
        return [built[name] for name in self._others]

    def build(
        self,
        name: str | None,
        entry: object,
        eval_kwargs: Settings | None = None,
        for_hook: bool = False,
    ) -> EvalSet:
        """Build the set of ``entry``.

        A set without an evaluator gets a copy of main's, retargeted to its dataset. A
        hook's set may score itself, and uses the very evaluator object that it is
        given.
        """
        written = get_setting(entry, 'evaluator')
        sets_ignore_index = 'ignore_index' in keys_in(written)
        with error_context(title_of(name)):
            entry = self._like_resolver.complete(entry)
            self._routes.check_entry(name, entry)
            with DefaultScope.overwrite_default_scope(entry.get('_scope_')):
                user = 'hook' if for_hook else self._stage
                source, built = self._build_source(name, entry, user)
                evaluator = entry.get('evaluator')
                has_own_evaluator = sets_ignore_index or (
                    bool(evaluator) and LIKE not in entry
                )
                if evaluator:
                    fresh = LIKE in entry or not for_hook
                    evaluator = self._build_evaluator(name, evaluator, written, fresh)
            scores_itself = for_hook and find_method(source, 'evaluate') is not None
            if not evaluator and not scores_itself and self._main.get('evaluator'):
                if self._routes.is_foreign(name):
                    raise ConfigError(
                        f'it goes to task {self._routes.task_of(name)!r}, which the '
                        'main evaluator cannot score. Give it an evaluator, or like.'
                    )
                main = get_setting(self._main['dataloader'], 'dataset')
                copied = retarget_evaluator(
                    self._main['evaluator'], main, source.dataset
                )
                evaluator = self._build_evaluator(name, copied, None, fresh=True)
        return EvalSet(
            self._runner,
            name,
            source,
            evaluator or None,
            eval_kwargs,
            built,
            has_own_evaluator,
        )

    def _build_evaluator(
        self, name: str | None, evaluator: object, written: object, fresh: bool
    ) -> Evaluator:
        earlier = itertools.takewhile(lambda other: other != name, self._others)
        entries = self._main, *(self._others[other] for other in earlier)
        taken = [get_setting(entry, 'evaluator') for entry in entries]
        evaluator = with_own_outputs(evaluator, name or 'hook', taken, written)
        return build_evaluator(self._runner, evaluator, fresh)

    def _build_source(
        self, name: str | None, entry: Settings, user: str, is_main: bool = False
    ) -> tuple[Source, BuiltDataset]:
        loader = entry['dataloader']
        parent = None
        if not is_main:
            parent = self._main['dataloader'] or given_dataloader(self._runner, 'train')
        describe = partial(
            describe_set, name, entry, user, self._routes, self._main, is_main=is_main
        )
        if not is_dataloader_dict(loader):
            source = build_source(name, loader, parent)
            return source, self._classes.build(describe(source.dataset))
        entry_keys = {key: entry[key] for key in (LIKE, '_scope_') if key in entry}
        if not is_main:
            loader = self._with_tta(loader)
        loader = {**entry_keys, **loader}
        check_dataloader_dict(loader, EVALUATION, parent)
        built = self._classes.build(describe(loader['dataset']))
        return build_source(name, {**loader, 'dataset': built.dataset}, parent), built

    def _with_tta(self, loader: Settings) -> Settings:
        """Give ``loader`` main's pipeline, if the model augments at test time.

        A test script's ``--tta`` changes the model, and only main's pipeline.
        """
        if not isinstance(unwrapped(self._runner.model), BaseTTAModel):
            return loader
        cfg = self._runner.cfg
        main = get_setting(self._main['dataloader'], 'dataset')
        pipeline = get_setting(leaves(main)[0], 'pipeline')
        plain_loaders = [
            cfg.get('val_dataloader'),
            dict(dataset=dict(pipeline=cfg.get('test_pipeline'))),
        ]

        def augment(leaf: Any) -> Any:
            leaf_pipeline = get_setting(leaf, 'pipeline')
            if (
                not isinstance(leaf, Mapping)
                or leaf_pipeline == pipeline
                or augments_at_test_time(leaf_pipeline)
            ):
                return leaf
            if any(
                has_pipelines_of(plain_loader, dict(dataset=leaf))
                for plain_loader in plain_loaders
            ):
                return {**leaf, 'pipeline': pipeline}
            raise ConfigError(
                'the model augments at test time, but this set has a pipeline of its '
                "own with no TestTimeAug. Add one, or use main's with like='main'."
            )

        return {**loader, 'dataset': with_leaves(loader.get('dataset'), augment)}
