"""Turns a run's sets into settings for mmengine's stock validation and test loops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from mmengine.config import Config

from ..compat.dataloader import usable_options
from ..labels.config import RunConfig, describe_set, task_models
from ..labels.run import RunClasses
from ..labels.training import LoadPolicy
from ..sources.annotations import retarget_evaluator
from ..sources.config_files import read_beside
from ..sources.parse import EVALUATION, inherit, is_dataloader_dict
from ..sources.routes import Routes
from ..sources.set_entries import (
    STAGES,
    SetLikeResolver,
    set_entries,
    title_of,
    with_label_keys,
)
from ..sources.train_spec import TrainSpec
from ..utils.errors import error_context
from ..utils.settings import Settings, get_setting, type_name, without_directives
from .plain_config import is_ours
from .plain_labels import NeedsMap, as_stock_dataset

_IN_ORDER = dict(type='DefaultSampler', shuffle=False)


class _Candidate(NamedTuple):
    title: str
    #: The set's ``cfg``, ``dataloader`` and ``evaluator``.
    parts: Settings
    #: Why the toolbox cannot score the set correctly, or ``None`` if it can.
    obstacle: str | None


class PlainSets:
    """The sets of a run that a toolbox can score correctly without this package.

    Args:
        cfg: The run's config.
        routes: The routes of the run's model.
        meta: The checkpoint's ``meta``.
    """

    def __init__(self, cfg: Config, routes: Routes, meta: Settings) -> None:
        self._cfg, self._routes, self._meta = cfg, routes, meta
        self._entries = {s: set_entries(cfg.get(f'{s}_cfg') or {}) for s in STAGES}
        self.names = [name for entries in self._entries.values() for name in entries]

    @cached_property
    def classes(self) -> RunClasses:
        """The class lists of the run's tasks."""
        cfg, read = self._cfg, partial(read_beside, self._cfg)
        config = RunConfig(self._routes, task_models(self._routes), {}, read)
        loop, main = cfg.get('train_cfg') or {}, cfg.get('train_dataloader')
        spec = TrainSpec.parse(loop)
        policy = LoadPolicy(may_load=False, read_meta=lambda: self._meta)
        is_omni = type_name(loop).startswith('Omni')
        return config.open_classes(
            spec.entries(main, read), spec.classes, policy, is_omni=is_omni
        )

    def settings_for(self, task: str, source: str | None) -> tuple[Settings, list[str]]:
        """Return a task's loops, loaders and evaluators, and a note on each choice."""
        settings, notes = {}, []
        passed_over = {}
        for stage in STAGES:
            title, parts = None, {}
            for candidate in self._candidates(stage, task, source):
                if candidate.obstacle is None:
                    title, parts = candidate.title, dict(candidate.parts)
                    break
                passed_over[candidate.title] = candidate
            if title is not None:
                notes.append(f'Its {stage}_dataloader is {title}.')
            keys = 'cfg', 'dataloader', 'evaluator'
            settings.update({f'{stage}_{key}': parts.get(key) for key in keys})
        notes += [
            f'Passed over {skipped.title}: {skipped.obstacle}.'
            for skipped in passed_over.values()
        ]
        if settings['test_dataloader'] is None and passed_over:
            best = next(iter(passed_over.values()))
            settings['test_dataloader'] = best.parts['dataloader']
            notes.append(
                "So the toolbox's inferencer runs the export, but its test script does "
                "not. To score the run's own checkpoint on every validation set, use "
                '`omni-test CONFIG CHECKPOINT --val`.'
            )
        elif settings['test_dataloader'] is None:
            notes.append(
                'It has no test_dataloader, which test scripts and inferencers need. '
                'Add a set of this task to val_cfg.sources, and export again.'
            )
        return settings, notes

    def _candidates(
        self, wanted: str, task: str, source: str | None
    ) -> Iterator[_Candidate]:
        """Yield the sets that could serve the stage ``wanted``, best first.

        A test falls back on the validation sets, which the run scored.
        """
        routes = self._routes
        stages = dict.fromkeys([wanted, 'val'])
        task_sets = [name for name in self.names if routes.task_of(name) == task]
        ranked: list[str | None] = [None if task == routes.main else task, *task_sets]
        if source in task_sets:
            ranked.insert(0, source)
        for name in dict.fromkeys(ranked):
            for stage in stages:
                title = f'{title_of(name)} of {stage}_cfg'
                with error_context(title):
                    found = self._candidate(title, self._cfg, stage, name, task)
                if found:
                    yield found
        if (file := routes.tasks[task].file) is not None:
            found = self._candidate(
                f'that of {file.filename}', file, wanted, None, task
            )
            if found:
                yield found

    def _candidate(
        self, title: str, cfg: Config, stage: str, name: str | None, task: str
    ) -> _Candidate | None:
        main = {key: cfg.get(f'{stage}_{key}') for key in ('dataloader', 'evaluator')}
        entry = main if name is None else self._entries[stage].get(name)
        likes = SetLikeResolver(
            main, self._entries[stage], partial(read_beside, cfg), stage
        )
        entry = likes.resolve(with_label_keys(entry or {}))
        loader, evaluator = entry.get('dataloader'), entry.get('evaluator')
        if not is_dataloader_dict(loader):
            return None
        loader = _stock_loader(loader, main['dataloader'])
        if not evaluator:
            main_dataset = get_setting(main['dataloader'], 'dataset')
            evaluator = retarget_evaluator(
                main['evaluator'], main_dataset, loader['dataset']
            )
        set_scope = entry.get('_scope_') or cfg.get('default_scope')
        task_scope = self._routes.tasks[task].scope
        described = describe_set(
            name,
            {**entry, '_scope_': set_scope},
            stage,
            self._routes,
            main,
            loader['dataset'],
            name is None,
        )
        obstacle = None
        try:
            loader['dataset'] = as_stock_dataset(
                replace(described, task=task), evaluator, self.classes
            )
        except NeedsMap as reason:
            obstacle = str(reason)
        if cfg is self._cfg and task_scope and set_scope != task_scope:
            loader['dataset'] = _in_scope(loader['dataset'], set_scope)
            evaluator = _in_scope(evaluator, set_scope)
        loop = cfg.get(f'{stage}_cfg') or {}
        stock = dict(fp16=True) if loop.get('fp16') else {}
        return _Candidate(
            title, dict(cfg=stock, dataloader=loader, evaluator=evaluator), obstacle
        )


def _stock_loader(loader: Settings, main: object) -> dict[str, Any]:
    result = usable_options(
        inherit(without_directives(loader), main, EVALUATION.inherits)
    )
    for key in ('drop_last', 'shuffle'):
        result.pop(key, None)
    if type_name(result.get('collate_fn')) == 'pseudo_collate':
        del result['collate_fn']  # the default; inferencers cannot read the dict
    if 'sampler' not in result or is_ours(result['sampler']):
        result['sampler'] = _IN_ORDER
    return result


def _in_scope(cfg: Any, scope: str | None) -> Any:
    if isinstance(cfg, Mapping):
        return {'_scope_': scope, **cfg}
    return [_in_scope(item, scope) for item in cfg]
