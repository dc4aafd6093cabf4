"""From the entries of a loop's ``sources``, or of a hook, to evaluation sets."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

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
from .sets import EvalSet, build_evaluator, build_source, find_method


class SetBuilder:
    """Builds the sets beside a main one.

    Args:
        runner: The Runner.
        stage: ``'val'`` or ``'test'``: what ``like`` takes from a config file.
        main: The main set's ``dataloader`` and ``evaluator``, as they were given.
        others: The entries that ``like`` may name.
        classes: The run's.
    """

    def __init__(
        self,
        runner: Runner,
        stage: str,
        main: Settings,
        others: Settings,
        classes: RunClasses,
    ) -> None:
        self._runner, self._main, self._others = runner, main, others
        self._likes = SetLikeResolver(main, others, partial(read_for, runner), stage)
        self._routes, self._stage, self._classes = (
            routes_of(runner.model),
            stage,
            classes,
        )

    def build_main(self) -> EvalSet:
        """The stock set."""
        with error_context(title_of(None)):
            entry = with_label_keys(self._main)
            source, built = self._build_source(None, entry, self._stage, is_main=True)
            evaluator = build_evaluator(self._runner, entry['evaluator'])
        return EvalSet(self._runner, None, source, evaluator, built=built)

    def build_others(self) -> list[EvalSet]:
        """All of ``others``."""

        def precedence(name: str) -> tuple[bool, bool]:
            """Sorts first the sets that could tell their task's classes, if need be."""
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
        """A set with its own evaluator, or else a copy of main's that follows it.

        A hook's set may score itself, and uses the very evaluator that it is given.
        """
        wrote_void = 'ignore_index' in keys_in(get_setting(entry, 'evaluator'))
        with error_context(title_of(name)):
            self._routes.check_entry(name, entry := self._likes.complete(entry))
            with DefaultScope.overwrite_default_scope(entry.get('_scope_')):
                user = 'hook' if for_hook else self._stage
                source, built = self._build_source(name, entry, user)
                evaluator, fresh = entry.get('evaluator'), LIKE in entry or not for_hook
                has_own = wrote_void or (bool(evaluator) and LIKE not in entry)
                evaluator = evaluator and build_evaluator(
                    self._runner, evaluator, fresh
                )
            scores_itself = for_hook and find_method(source, 'evaluate')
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
                evaluator = build_evaluator(self._runner, copied, fresh=True)
        return EvalSet(
            self._runner, name, source, evaluator or None, eval_kwargs, built, has_own
        )

    def _build_source(
        self, name: str | None, entry: Settings, user: str, is_main: bool = False
    ) -> tuple[Source, BuiltDataset]:
        loader, parent = entry['dataloader'], None
        if not is_main:
            parent = self._main['dataloader'] or given_dataloader(self._runner, 'train')
        described = partial(
            describe_set, name, entry, user, self._routes, self._main, is_main=is_main
        )
        if not is_dataloader_dict(loader):
            source = build_source(name, loader, parent)
            return source, self._classes.build(described(source.dataset))
        passed_on = {key: entry[key] for key in (LIKE, '_scope_') if key in entry}
        loader = {**passed_on, **(loader if is_main else self._with_tta(loader))}
        check_dataloader_dict(loader, EVALUATION, parent)
        built = self._classes.build(described(loader['dataset']))
        return build_source(name, {**loader, 'dataset': built.dataset}, parent), built

    def _with_tta(self, loader: Settings) -> Settings:
        """A test script's ``--tta`` changes the model, and only main's pipeline."""
        if not isinstance(unwrapped(self._runner.model), BaseTTAModel):
            return loader
        cfg, main = self._runner.cfg, get_setting(self._main['dataloader'], 'dataset')
        pipeline = get_setting(leaves(main)[0], 'pipeline')
        plain = [
            cfg.get('val_dataloader'),
            dict(dataset=dict(pipeline=cfg.get('test_pipeline'))),
        ]

        def augment(leaf: Any) -> Any:
            own = get_setting(leaf, 'pipeline')
            if (
                not isinstance(leaf, Mapping)
                or own == pipeline
                or augments_at_test_time(own)
            ):
                return leaf
            if any(has_pipelines_of(one, dict(dataset=leaf)) for one in plain):
                return {**leaf, 'pipeline': pipeline}
            raise ConfigError(
                'the model augments at test time, but this set has a pipeline of its '
                "own with no TestTimeAug. Add one, or use main's with like='main'."
            )

        return {**loader, 'dataset': with_leaves(loader.get('dataset'), augment)}
