"""Supports the hooks that switch a run to another loader, or another loss, midway.

Such a hook acts once, in one epoch, and leaves nothing in a checkpoint. So a resumed
run shows it the epochs that are over again.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..sources.parse import MAIN, is_dataloader_dict
from ..toolboxes.registry import is_listed
from ..utils.errors import log
from ..utils.patching import intercepting
from ..utils.settings import type_name

EPOCH_STAGES = 'before_train_epoch', 'after_train_epoch'
#: A resumed run goes through these anyway.
_STAGES_OF_A_START = 'before_train', 'load_state_dict'
#: The keys of ``train_dataloader`` that mmengine's builder would fail on.
_OWN_KEYS = (*MAIN.more_keys, 'max_bad_samples')


@contextmanager
def showing_stock_dataloader(runner: Runner) -> Iterator[None]:
    """Take our keys out of ``runner.cfg.train_dataloader``, except during a save.

    Hooks build their new loader from it. The loop applies the keys to that loader.
    """
    written = runner.cfg.get('train_dataloader')
    with ExitStack() as stack:
        if is_dataloader_dict(written) and written.keys() & _OWN_KEYS:
            stock = {k: v for k, v in written.items() if k not in _OWN_KEYS}
            stack.enter_context(_with_dataloader(runner, stock))
            save = partial(_save_with, runner, written)
            stack.enter_context(intercepting(runner, 'save_checkpoint', save))
        yield


@contextmanager
def _with_dataloader(runner: Runner, dataloader: object) -> Iterator[None]:
    before, runner.cfg.train_dataloader = runner.cfg.train_dataloader, dataloader
    try:
        yield
    finally:
        runner.cfg.train_dataloader = before


def _save_with(
    runner: Runner,
    dataloader: object,
    save: Callable[..., None],
    *args: object,
    **kwargs: object,
) -> None:
    with _with_dataloader(runner, dataloader):
        save(*args, **kwargs)


def calling_hook(runner: Runner) -> dict[str, str]:
    """Return ``{class name: stage}`` for the hook that is on the call stack, if any."""
    found: dict[str, str] = {}
    for frame, _ in traceback.walk_stack(None):  # outwards, so its stage comes last
        if any(frame.f_locals.get('self') is hook for hook in runner.hooks):
            found = {type_name(frame.f_locals['self']): frame.f_code.co_name}
    return found


def switching_hooks(
    runner: Runner, replaced_by: Mapping[str, str]
) -> dict[str, list[Hook]]:
    """Return the hooks that a resume must call again, for each of ``EPOCH_STAGES``.

    Args:
        runner: The Runner.
        replaced_by: The stage in which each hook has replaced main's loader so far.
    """
    hooks: dict[str, list[Hook]] = {stage: [] for stage in EPOCH_STAGES}
    for hook in runner.hooks:
        is_known = is_listed('mode_switch_hooks', hook)
        stage = EPOCH_STAGES[0] if is_known else replaced_by.get(type_name(hook))
        if stage in hooks:
            hooks[stage].append(hook)
        elif stage not in (None, *_STAGES_OF_A_START) and not hasattr(
            hook, 'state_dict'
        ):
            log(
                f"{type_name(hook)} had replaced main's loader in {stage}, which a "
                "resume cannot repeat, so main has the config's loader again. Replace "
                'it in before_train_epoch, or in a load_state_dict of the hook.'
            )
    return hooks
