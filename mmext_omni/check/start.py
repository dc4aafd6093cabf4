"""Starts a config's run as training does, without a GPU and without leaving a trace."""

from __future__ import annotations

import copy
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from ..compat.config import check_can_be_dumped
from ..compat.loops import loop_class, names_stock_loop
from ..compat.runner import scratch_globals
from ..evaluation.output_paths import map_output_paths
from ..extension import OmniTrainLoop
from ..utils.errors import USE_OMNI_LOOP, ConfigError
from ..utils.settings import type_name

#: Settings that reach outside the work dir, or that only speed a run up.
_LEFT_OUT = dict(launcher='none', resume=False, compile=None, log_level='WARNING')
_LOG_LINE = re.compile(r'^\d+/\d+/\d+ [\d:]+ - \w+ - (\w+) - ', re.MULTILINE)
#: mmengine's warnings that are about no setting of the user's.
_NOISE = re.compile('deprecated|The prefix is not set|has no metainfo|Failed to add')


@contextmanager
def trial_config(cfg: Config) -> Iterator[Config]:
    """Yield a copy of ``cfg`` that runs here, quietly, in a folder of its own."""
    for key in ('model', 'train_cfg'):
        if cfg.get(key) is None:
            raise ConfigError(f'{cfg.filename} has no {key}. Is it a complete config?')
    cfg = copy.deepcopy(cfg)
    if cfg.get('resume'):
        cfg.load_from = None
    for key, value in _LEFT_OUT.items():
        cfg[key] = value
    _use_omni_loops(cfg)
    if cfg.get('visualizer'):
        cfg.visualizer['vis_backends'] = None
    hooks = [
        *(cfg.get('default_hooks') or {}).values(),
        *(cfg.get('custom_hooks') or ()),
    ]
    for hook in hooks:
        if isinstance(hook, dict):
            hook.pop('out_dir', None)
            if type_name(hook) == 'OmniEvalHook' and hook.get('initial'):
                hook.update(initial=False)
    if get_device() == 'cpu':
        _use_full_precision(cfg)
    with (
        TemporaryDirectory() as cfg.work_dir,
        redirect_stdout(io.StringIO()),
        scratch_globals(),
    ):
        yield cfg


def _use_omni_loops(cfg: Config) -> None:
    """Put ours in place of the stock loops, which they equal for a single source."""
    loop = cfg.train_cfg
    if names_stock_loop(loop):
        by_epoch = loop.pop('by_epoch', type_name(loop) == 'EpochBasedTrainLoop')
        loop['type'] = 'OmniEpochTrainLoop' if by_epoch else 'OmniIterTrainLoop'
    for stage in ('Val', 'Test'):
        loop = cfg.get(f'{stage.lower()}_cfg')
        is_stock = type_name(loop) in ('None', f'{stage}Loop')
        if loop is not None and is_stock and loop.keys() <= {'type', 'fp16'}:
            loop['type'] = f'Omni{stage}Loop'


def _use_full_precision(cfg: Config) -> None:
    wrapper = cfg.get('optim_wrapper') or {}
    if type_name(wrapper) == 'AmpOptimWrapper':
        wrapper['type'] = 'OptimWrapper'
        for key in ('loss_scale', 'dtype', 'use_fsdp'):
            wrapper.pop(key, None)
    for loop in filter(None, map(cfg.get, ('val_cfg', 'test_cfg'))):
        loop.pop('fp16', None)


def build_runner(cfg: Config) -> Runner:
    """Build the Runner of a ``trial_config``, as ``omni-train`` would."""
    check_can_be_dumped(cfg.to_dict())
    cfg = copy.deepcopy(cfg)
    runner = RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)
    runner.build_evaluator = partial(_writing_aside, runner, runner.build_evaluator)
    kind = loop_class(cfg.train_cfg)
    if kind is not object and not issubclass(kind, OmniTrainLoop):
        raise CannotCheck(
            f'{type_name(cfg.train_cfg)} cannot be checked. {USE_OMNI_LOOP}.'
        )
    return runner


def _writing_aside(
    runner: Runner, build: Callable[[Any], Evaluator], evaluator: object
) -> Evaluator:
    """Build an evaluator whose files cannot replace the user's saved predictions."""

    def aside(metric: object, key: str, path: str) -> str:
        return os.path.join(mkdtemp(dir=runner.work_dir), os.path.basename(path))

    return build(map_output_paths(evaluator, aside))


class CannotCheck(ConfigError):
    """The check itself cannot go on, whatever training would do."""


class _Over(BaseException):
    """Ends the run. No handler of a hook or a loop takes it for an error."""


class TakeOver(Hook):
    """Calls ``action`` in place of the first iteration, once all is set up for that.

    Attributes:
        has_begun: Whether training has accepted the config.
    """

    priority = 100  # the lowest

    def __init__(self, action: Callable[[Runner], Any]) -> None:
        self._action = action
        self.has_begun = False

    def run(self, runner: Runner) -> None:
        """Start ``runner``'s training."""
        runner.register_hook(self)
        with suppress(_Over):
            runner.train()
        if not self.has_begun:
            raise ConfigError(
                'the run has no iteration. Raise max_epochs or max_iters.'
            )

    def before_train_epoch(self, runner: Runner) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._action(runner)
            raise _Over


def logged_warnings(runner: Runner) -> list[str]:
    """List the warnings in the Runner's log so far."""
    texts = (path.read_text('utf-8') for path in Path(runner.log_dir).glob('*.log'))
    _, *parts = _LOG_LINE.split(''.join(texts))
    warnings = (
        t.strip() for level, t in zip(parts[::2], parts[1::2]) if level == 'WARNING'
    )
    return [text for text in dict.fromkeys(warnings) if not _NOISE.search(text)]
