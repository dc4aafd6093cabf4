"""From the entries of a loop's ``sources``, or of a hook, to evaluation sets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mmengine.config import Config
from mmengine.model import BaseTTAModel
from mmengine.registry import DefaultScope
from mmengine.runner import Runner

from ..compat.config import merged
from ..compat.runner import given_dataloader
from ..errors import ConfigError, blame, check_keys
from ..settings import Settings, arguments, keys_in, setting
from ..sources.config_files import read_for
from ..sources.labelled import check_copied_classes
from ..sources.like import LIKE, Likes, as_dict, loader_of, merge_loaders
from ..sources.parse import is_dataloader_dict
from ..sources.recipes import has_recipe_of
from ..sources.routes import routes_of
from ..sources.source import Source
from ..toolboxes.common.datasets import leaves, with_leaves
from ..toolboxes.common.models import unwrapped
from ..toolboxes.common.pipelines import augments_at_test_time
from .classes import TaskClasses
from .sets import EvalSet, build_evaluator, build_source, find_method, title_of
from .truth import follow_dataset


class SetLikes(Likes):
    """Makes the copies among sets, whose entries hold a dataloader and an evaluator."""

    def __init__(
        self,
        main: Settings,
        others: Settings,
        read: Callable[[str], Config],
        stage: str,
    ) -> None:
        named = {name: entry for name, entry in others.items() if name != 'main'}
        super().__init__({'main': main, **named}, read)
        self._stage = stage

    def _from_file(self, cfg: Config) -> Settings:
        evaluator = cfg.get(f'{self._stage}_evaluator')
        return dict(dataloader=loader_of(cfg, self._stage), evaluator=evaluator)

    def _to_copy(self, entry: Any) -> Settings:
        if setting(entry, 'dataloader') is None:
            raise ConfigError('like names a set that has no dataloader to copy.')
        return entry

    def _merge(self, own: Settings, base: Settings) -> dict[str, Any]:
        result, given = {**base, **own}, own.get('dataloader', {})
        if is_dataloader_dict(given) and not given.get('_delete_'):
            result['dataloader'] = merge_loaders(given, as_dict(base['dataloader']))
        changes, evaluator = own.get('evaluator') or {}, base.get('evaluator')
        if evaluator is None or not isinstance(changes, Mapping):
            return result
        if not changes.get('_delete_'):
            old, new = (setting(one['dataloader'], 'dataset') for one in (base, result))
            evaluator = follow_dataset(evaluator, old, new, keys_in(changes))
        if changes:
            pair = merged(dict(evaluator=changes), dict(evaluator=evaluator))
            evaluator = pair['evaluator']
        return dict(result, evaluator=evaluator)


class SetBuilder:
    """Builds the sets beside a main one.

    Args:
        runner: The Runner.
        stage: ``'val'`` or ``'test'``: what ``like`` takes from a config file.
        main: The main set's ``dataloader`` and ``evaluator``, as they were given.
        others: The entries that ``like`` may name.
        main_dataset: That of the main set, if it is built.
    """

    def __init__(
        self,
        runner: Runner,
        stage: str,
        main: Settings,
        others: Settings,
        main_dataset: object = None,
    ) -> None:
        self._runner, self._main, self._others = runner, main, others
        self._likes = SetLikes(main, others, partial(read_for, runner), stage)
        self._routes = routes_of(runner.model)
        self._classes = TaskClasses(runner, main_dataset)

    def build_others(self) -> list[EvalSet]:
        """All of ``others``."""
        # First those that may have to tell the rest their task's classes.
        order = sorted(self._others.items(), key=lambda x: self._classes.precedence(*x))
        built = {name: self.build(name, entry) for name, entry in order}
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
        with blame(title := title_of(name)):
            self._routes.check_entry(name, entry := self._complete(entry))
            with DefaultScope.overwrite_default_scope(entry.get('_scope_')):
                source = self._build_source(name, entry)
                evaluator, fresh = entry.get('evaluator'), LIKE in entry or not for_hook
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
                main = setting(self._main['dataloader'], 'dataset')
                copied = follow_dataset(self._main['evaluator'], main, source.dataset)
                evaluator = build_evaluator(self._runner, copied, fresh=True)
            check_copied_classes(title, entry, source.dataset)
            labels = self._classes.match(name, source.dataset, entry.get('labels'))
        return EvalSet(
            self._runner, name, source, evaluator or None, eval_kwargs, labels
        )

    def _complete(self, entry: object) -> Settings:
        if not isinstance(entry, Mapping) or not entry.keys() & {'like', 'dataloader'}:
            raise ConfigError(
                "give dict(dataloader=..., evaluator=...), or dict(like='main', "
                f'dataloader=...), not {entry!r}.'
            )
        check_keys(
            'key', arguments(entry), ('like', 'dataloader', 'evaluator', 'labels')
        )
        return self._likes.resolve(entry)

    def _build_source(self, name: str | None, entry: Settings) -> Source:
        loader = entry['dataloader']
        if is_dataloader_dict(loader):
            passed_on = {
                key: entry[key] for key in ('labels', LIKE, '_scope_') if key in entry
            }
            loader = {**passed_on, **self._with_tta(loader)}
        parent = self._main['dataloader'] or given_dataloader(self._runner, 'train')
        return build_source(name, loader, parent)

    def _with_tta(self, loader: Settings) -> Settings:
        """A test script's ``--tta`` changes the model, and only main's pipeline."""
        if not isinstance(unwrapped(self._runner.model), BaseTTAModel):
            return loader
        cfg, main = self._runner.cfg, setting(self._main['dataloader'], 'dataset')
        pipeline = setting(leaves(main)[0], 'pipeline')
        plain = [
            cfg.get('val_dataloader'),
            dict(dataset=dict(pipeline=cfg.get('test_pipeline'))),
        ]

        def augment(leaf: Any) -> Any:
            own = setting(leaf, 'pipeline')
            if (
                not isinstance(leaf, Mapping)
                or own == pipeline
                or augments_at_test_time(own)
            ):
                return leaf
            if any(has_recipe_of(one, dict(dataset=leaf)) for one in plain):
                return {**leaf, 'pipeline': pipeline}
            raise ConfigError(
                'the model augments at test time, but this set has a pipeline of its '
                "own with no TestTimeAug. Add one, or use main's with like='main'."
            )

        return {**loader, 'dataset': with_leaves(loader.get('dataset'), augment)}
