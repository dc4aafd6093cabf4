"""Finds a config's further mistakes, once training has stopped at the first.

Each part is built by itself, so that one mistake does not hide the next. A part that
depends on a broken one is left out, since its error would say nothing new.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, OPTIMIZERS, PARAM_SCHEDULERS
from mmengine.runner import Runner
from torch import nn

from ..evaluation.checks import check_images_are_there
from ..evaluation.set_builder import SetBuilder
from ..labels.choosing import UNION
from ..labels.config import RunConfig
from ..labels.run import RunClasses
from ..labels.training import LoadPolicy
from ..mixing import MIXES
from ..planning.plan import Plan
from ..sources.config_files import read_for
from ..sources.parse import (
    BESIDE_MAIN,
    MAIN,
    check_dataloader_dict,
    is_dataloader_dict,
    parse_source,
)
from ..sources.routes import multi_task_class, routes_of
from ..sources.set_entries import set_entries, title_of
from ..sources.sizes import measure
from ..sources.source import Source
from ..sources.train_spec import TrainSpec
from ..utils.errors import (
    CheckpointError,
    ConfigError,
    describe_error,
    did_you_mean,
    error_context,
)
from ..utils.settings import get_setting, texts_in, type_name
from .page import Page
from .start import build_runner

_NO_TYPE = 'None is not a callable object'


def add_problem(page: Page, error: BaseException) -> None:
    """Add an error's message to the page's problems, unless it is there already."""
    is_explained = isinstance(error, (ConfigError, CheckpointError))
    text = str(error) if is_explained else describe_error(error)
    ending = text.rpartition(': ')[2] if not is_explained else text
    # Before a loop is built, a set's title also says which stage it is of.
    known = [problem.replace(' of val_cfg: ', ': ') for problem in page.problems]
    if not any(ending in problem or problem in text for problem in known):
        page.problems.append(text)


class _NoModel(BaseModel):
    """Stands in for a model that cannot be built."""

    def __init__(self, **_: object) -> None:
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, *args: object, **kwargs: object) -> Any:
        raise NotImplementedError


class FurtherProblems:
    """Adds to ``page`` the mistakes in each part of a ``trial_config``."""

    def __init__(self, cfg: Config, page: Page) -> None:
        self._cfg, self._page = cfg, page
        self._spec = TrainSpec.parse(cfg.train_cfg)
        self._has_model = True

    def find(self) -> None:
        """Check every part."""
        runner = self._bare_runner()
        if runner is not None:
            self._check_hooks()
            self._check_optimizer(runner)
            with self._noting():
                self._check_data(runner)
        self._page.notes.append(
            'Training would not start, so no sample was drawn and no step was tried. '
            'What depends on a broken part is checked once that is mended.'
        )

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            add_problem(self._page, error)

    def _bare_runner(self) -> Runner | None:
        cfg = copy.deepcopy(self._cfg)
        cfg.default_hooks = cfg.custom_hooks = None
        with self._noting():
            return build_runner(cfg)
        cfg.model, self._has_model = dict(type=_NoModel), False
        with suppress(Exception):  # then it was not the model's fault
            return build_runner(cfg)
        return None

    def _check_hooks(self) -> None:
        cfg = self._cfg
        defaults = (cfg.get('default_hooks') or {}).values()
        for hook in filter(None, [*defaults, *(cfg.get('custom_hooks') or ())]):
            if isinstance(hook, dict) and 'type' in hook:
                with self._noting():
                    HOOKS.build({k: v for k, v in hook.items() if k != 'priority'})

    def _check_optimizer(self, runner: Runner) -> None:
        path = self._cfg.get('load_from')
        is_local = path and '://' not in path
        is_missing = is_local and not os.path.exists(os.path.expanduser(path))
        if is_missing and not any(path in known for known in self._page.problems):
            self._page.problems.append(f'load_from is {path!r}, which does not exist.')
        with self._noting():
            kind = get_setting(self._cfg.optim_wrapper.get('optimizer'), 'type')
            if isinstance(kind, str) and OPTIMIZERS.get(kind) is None:
                # mmengine's own error names neither the key nor the value.
                problems = self._page.problems
                problems[:] = [one for one in problems if _NO_TYPE not in one]
                raise ConfigError(
                    f'optim_wrapper: no optimizer is registered as {kind!r}.'
                    + did_you_mean(kind, list(OPTIMIZERS.module_dict))
                )
            wrapper = runner.build_optim_wrapper(copy.deepcopy(self._cfg.optim_wrapper))
            given = self._cfg.get('param_scheduler') or []
            for one in given if isinstance(given, (list, tuple)) else [given]:
                if 'type' in one:
                    with self._noting():
                        defaults = dict(optimizer=wrapper, epoch_length=10, end=10**6)
                        PARAM_SCHEDULERS.build(one, default_args=defaults)

    def _check_data(self, runner: Runner) -> None:
        entries = self._sound_entries(runner)
        classes = self._open_classes(runner, entries)
        sources = []
        for name, entry in entries.items():
            with self._noting(), error_context(f'source {name!r}'):
                sources.append(self._build_source(name, entry, classes))
        with self._noting():
            mix = MIXES.build(self._spec.mix_config)
            if len(sources) == len(self._spec.source_names):
                Plan(sources, mix, self._spec.epoch_length).bind(10**6, seed=0)
        if classes is not None and self._cfg.get('val_cfg') is not None:
            self._check_sets(runner, classes)

    def _sound_entries(self, runner: Runner) -> dict[str, Any]:
        spec, main, entries = self._spec, self._cfg.train_dataloader, {}
        for name in spec.source_names:
            with self._noting():
                is_main = name == spec.main_name
                read = partial(read_for, runner)
                entry = main if is_main else spec.entry(name, main, read)
                with error_context(f'source {name!r}'):
                    if is_dataloader_dict(entry):
                        check_dataloader_dict(
                            entry, MAIN if is_main else BESIDE_MAIN, main
                        )
                        routes_of(runner.model).check_entry(name, entry)
                entries[name] = entry
        return entries

    def _open_classes(
        self, runner: Runner, entries: dict[str, Any]
    ) -> RunClasses | None:
        """Return the classes of the sources that fit, and drop the others' entries."""
        spec, config = self._spec, replace(RunConfig.of(runner), stages={})
        if not self._has_model and multi_task_class(self._cfg.model):
            return None  # nothing tells which source is of which task
        headless = {task: replace(one, model={}) for task, one in config.models.items()}
        while spec.main_name in entries:
            lacks_sources = len(entries) < len(spec.source_names)
            if lacks_sources and UNION in texts_in(spec.classes):
                config = replace(config, models=headless)  # which lacks some classes
            try:
                return config.open_classes(
                    entries, spec.classes, LoadPolicy(needed=list(entries))
                )
            except ConfigError as error:
                add_problem(self._page, error)
                blamed = [n for n in entries if str(error).startswith(f'source {n!r}')]
            if blamed:
                del entries[blamed[0]]
            elif config.models is headless:
                break
            else:
                config = replace(config, models=headless)
        return None

    def _build_source(
        self, name: str, entry: Any, classes: RunClasses | None
    ) -> Source:
        main = self._cfg.train_dataloader
        if classes is not None and is_dataloader_dict(entry):
            entry = {**entry, 'dataset': classes.build_source(name).dataset}
        role = MAIN if name == self._spec.main_name else BESIDE_MAIN
        source = measure(parse_source(name, entry, role, 0, main))
        if not source.max_bad_samples:
            check_images_are_there(source.dataset)
        return source

    def _check_sets(self, runner: Runner, classes: RunClasses) -> None:
        cfg = self._cfg
        lacks_classes = UNION in texts_in(self._spec.classes) and not all(
            map(classes.has_opened, self._spec.source_names)
        )
        if lacks_classes or not type_name(cfg.val_cfg).startswith('Omni'):
            return
        others = set_entries(cfg.val_cfg)
        main = dict(dataloader=cfg.val_dataloader, evaluator=cfg.val_evaluator)
        builder = SetBuilder(runner, 'val', main, others, classes)
        for name in (None, *others):
            with self._noting():
                built = (
                    builder.build(name, others[name]) if name else builder.build_main()
                )
                with error_context(title_of(name)):
                    check_images_are_there(built.source.dataset)
