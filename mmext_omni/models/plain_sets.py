"""The sets of a run, as the stock loops' settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config

from ..compat.dataloader import usable_options
from ..errors import blame
from ..evaluation.entries import SetLikes
from ..evaluation.sets import title_of
from ..evaluation.truth import follow_dataset
from ..settings import Settings, arguments, setting, type_name
from ..sources.config_files import read_beside
from ..sources.labels import read_renames
from ..sources.names import name_entries
from ..sources.parse import EVALUATION, inherit, is_dataloader_dict
from ..sources.routes import Routes
from .plain_config import is_ours

_STAGES = ('val', 'test')
_IN_ORDER = dict(type='DefaultSampler', shuffle=False)


class PlainSets:
    """Those that a toolbox can score by itself, which leaves out any with ``labels``.

    Args:
        cfg: The run's config.
        routes: Its model's.
    """

    def __init__(self, cfg: Config, routes: Routes) -> None:
        self._cfg, self._routes = cfg, routes
        self._entries = {}
        for stage in _STAGES:
            loop = cfg.get(f'{stage}_cfg') or {}
            order = loop.get('source_order')
            self._entries[stage] = name_entries(loop.get('sources'), {}, order)
        self.names = [name for entries in self._entries.values() for name in entries]

    def settings_for(self, task: str, source: str | None) -> tuple[Settings, list[str]]:
        """The loops, loaders and evaluators of a config, and a line on each choice."""
        settings, notes = {}, []
        for stage in _STAGES:
            title, parts = next(self._choices(stage, task, source), ('nothing', {}))
            notes.append(f'Its {stage}_dataloader is {title}.')
            keys = 'cfg', 'dataloader', 'evaluator'
            settings.update({f'{stage}_{key}': parts.get(key) for key in keys})
        if settings['test_dataloader'] is None:
            notes.append(
                'A test script and an inferencer need one. Add a set of this task to '
                'val_cfg.sources, and export again.'
            )
        return settings, notes

    def _choices(
        self, wanted: str, task: str, source: str | None
    ) -> Iterator[tuple[str, Settings]]:
        """From the best down. A test falls back on validation, which the run scored."""
        routes, stages = self._routes, dict.fromkeys([wanted, 'val'])
        own = [name for name in self.names if routes.task_of(name) == task]
        main: list[str | None] = [None] if task == routes.main else [task, *own]
        for name in [source] * (source in own) + main:
            for stage in stages:
                with blame(title := f'{title_of(name)} of {stage}_cfg'):
                    parts = self._parts(
                        self._cfg, stage, name, routes.tasks[task].scope
                    )
                if parts:
                    yield title, parts
        file = routes.tasks[task].file
        if file is not None and (parts := self._parts(file, wanted, None, None)):
            yield f'that of {file.filename}', parts

    def _parts(
        self, cfg: Config, stage: str, name: str | None, scope: str | None
    ) -> Settings:
        main = {key: cfg.get(f'{stage}_{key}') for key in ('dataloader', 'evaluator')}
        entry = main if name is None else self._entries[stage].get(name)
        likes = SetLikes(
            main, self._entries[stage], lambda x: read_beside(cfg, x), stage
        )
        entry = likes.resolve(entry) or {}
        loader, evaluator = setting(entry, 'dataloader'), entry.get('evaluator')
        if (
            not is_dataloader_dict(loader)
            or read_renames(entry.get('labels')) is not None
        ):
            return {}
        loader = inherit(arguments(loader), main['dataloader'], EVALUATION.inherits)
        loader = usable_options(loader)
        for key in ('drop_last', 'shuffle'):
            loader.pop(key, None)
        if type_name(loader.get('collate_fn')) == 'pseudo_collate':
            del loader['collate_fn']  # the default; inferencers cannot read the dict
        if 'sampler' not in loader or is_ours(loader['sampler']):
            loader['sampler'] = _IN_ORDER
        if not evaluator:
            mains = setting(main['dataloader'], 'dataset')
            evaluator = follow_dataset(main['evaluator'], mains, loader['dataset'])
        if scope and (own := entry.get('_scope_') or cfg.get('default_scope')) != scope:
            loader['dataset'] = _in_scope(loader['dataset'], own)
            evaluator = _in_scope(evaluator, own)
        loop = cfg.get(f'{stage}_cfg') or {}
        stock = dict(fp16=True) if loop.get('fp16') else {}
        return dict(cfg=stock, dataloader=loader, evaluator=evaluator)


def _in_scope(cfg: Any, scope: str | None) -> Any:
    if isinstance(cfg, Mapping):
        return {'_scope_': scope, **cfg}
    return [_in_scope(one, scope) for one in cfg]
