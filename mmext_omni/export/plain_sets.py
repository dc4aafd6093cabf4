"""The sets of a run, as the stock loops' settings."""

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
    #: Its ``cfg``, ``dataloader`` and ``evaluator``.
    parts: Settings
    #: Why the toolbox cannot score it rightly, if it cannot.
    obstacle: str | None


class PlainSets:
    """Those that a toolbox can score rightly by itself.

    Args:
        cfg: The run's config.
        routes: Its model's.
        meta: That of the checkpoint.
    """

    def __init__(self, cfg: Config, routes: Routes, meta: Settings) -> None:
        self._cfg, self._routes, self._meta = cfg, routes, meta
        self._entries = {s: set_entries(cfg.get(f'{s}_cfg') or {}) for s in STAGES}
        self.names = [name for entries in self._entries.values() for name in entries]

    @cached_property
    def classes(self) -> RunClasses:
        """The run's."""
        cfg, read = self._cfg, partial(read_beside, self._cfg)
        config = RunConfig(self._routes, task_models(self._routes), {}, read)
        loop, main = cfg.get('train_cfg') or {}, cfg.get('train_dataloader')
        spec = TrainSpec.parse(loop)
        access = LoadPolicy(may_load=False, read_meta=lambda: self._meta)
        is_omni = type_name(loop).startswith('Omni')
        return config.open_classes(
            spec.entries(main, read), spec.classes, access, is_omni=is_omni
        )

    def settings_for(self, task: str, source: str | None) -> tuple[Settings, list[str]]:
        """The loops, loaders and evaluators of a config, and a line on each choice."""
        settings, notes, passed_over = {}, [], {}
        for stage in STAGES:
            title, parts = 'nothing', {}
            for candidate in self._candidates(stage, task, source):
                if candidate.obstacle is None:
                    title, parts = candidate.title, dict(candidate.parts)
                    break
                passed_over[candidate.title] = candidate
            notes.append(f'Its {stage}_dataloader is {title}.')
            keys = 'cfg', 'dataloader', 'evaluator'
            settings.update({f'{stage}_{key}': parts.get(key) for key in keys})
        notes += [
            f'Passed over {one.title}: {one.obstacle}.' for one in passed_over.values()
        ]
        if settings['test_dataloader'] is None and passed_over:
            settings['test_dataloader'] = next(iter(passed_over.values())).parts[
                'dataloader'
            ]
            notes.append(
                'Inferencers find their pipeline in its test_dataloader. It has no '
                "test_evaluator, so score the run's own checkpoint, with omni-test."
            )
        elif settings['test_dataloader'] is None:
            notes.append(
                'A test script and an inferencer need one. Add a set of this task to '
                'val_cfg.sources, and export again.'
            )
        return settings, notes

    def _candidates(
        self, wanted: str, task: str, source: str | None
    ) -> Iterator[_Candidate]:
        """From the best down. A test falls back on validation, which the run scored."""
        routes, stages = self._routes, dict.fromkeys([wanted, 'val'])
        own = [name for name in self.names if routes.task_of(name) == task]
        main: list[str | None] = [None, *own] if task == routes.main else [task, *own]
        for name in dict.fromkeys([source] * (source in own) + main):
            for stage in stages:
                title = f'{title_of(name)} of {stage}_cfg'
                with error_context(title):
                    found = self._candidate(title, self._cfg, stage, name, task)
                yield from [found] if found else ()
        if (file := routes.tasks[task].file) is not None:
            found = self._candidate(
                f'that of {file.filename}', file, wanted, None, task
            )
            yield from [found] if found else ()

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
            mains = get_setting(main['dataloader'], 'dataset')
            evaluator = retarget_evaluator(main['evaluator'], mains, loader['dataset'])
        own_scope, scope = (
            entry.get('_scope_') or cfg.get('default_scope'),
            self._routes.tasks[task].scope,
        )
        described = describe_set(
            name,
            {**entry, '_scope_': own_scope},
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
        if cfg is self._cfg and scope and own_scope != scope:
            loader['dataset'] = _in_scope(loader['dataset'], own_scope)
            evaluator = _in_scope(evaluator, own_scope)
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
    return [_in_scope(one, scope) for one in cfg]
