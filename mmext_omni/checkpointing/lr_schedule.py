"""Sets the learning rate after a resume: wholly the checkpoint's, or the config's."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import Runner

from ..compat.optim import optimizers_of, schedulers_of
from ..utils.errors import CheckpointError, check_choice
from ..utils.settings import Settings, fingerprint, same_settings, type_name
from .config_changes import Change
from .lr_replay import replay_schedule

SCHEDULE_CHOICES = ('checkpoint', 'config')
#: The settings that make a schedule.
_SCHEDULE_PATHS = (
    'optim_wrapper',
    'param_scheduler',
    'auto_scale_lr',
    'train_cfg.max_epochs',
    'train_cfg.max_iters',
    'train_cfg.epoch_length',
)
_HOW_TO_FOLLOW_CONFIG = (
    "To follow the config, set resume_schedule='config' in train_cfg, or pass "
    '--resume-schedule config.'
)
#: What a scheduler changes as it runs, or takes from the optimizer.
_RUNTIME_ATTRIBUTES = {
    'last_step',
    'best',
    'num_bad_epochs',
    'cooldown_counter',
    'base_values',
}


class ResumedSchedule:
    """Chooses between the checkpoint's and the config's schedule on a resume.

    Left alone, the Runner would load the checkpoint's numbers into the config's
    schedulers.

    Args:
        runner: The Runner, whose schedulers must not have been built yet.
        choice: One of ``SCHEDULE_CHOICES``, or ``None`` to refuse a changed schedule.
    """

    def __init__(self, runner: Runner, choice: str | None) -> None:
        check_choice('resume_schedule', choice, (*SCHEDULE_CHOICES, None))
        self._runner, self._choice = runner, choice
        self._configured = fingerprint(runner.param_schedulers)
        #: The config of the schedulers that the run follows, as JSON, if known.
        self.followed: str | None = self._configured
        #: The optimizers' settings and the schedulers' states at iteration 0.
        self._initial_state: tuple[list[Settings], list[Settings]] | None = None
        self._stored_schedulers: Any = None
        #: Why the optimizer starts afresh, if it does.
        self._fresh_optimizer_reason: str | None = None
        self._changes: Sequence[Change] | None = None

    def note_start(self) -> None:
        """Record the optimizers' settings and the schedulers' states at iteration 0.

        Call it once they are built, and before anything is loaded.
        """
        groups: list[Settings] = [_group_settings(group) for group in self._groups()]
        states = [scheduler.state_dict() for scheduler in schedulers_of(self._runner)]
        self._initial_state = copy.deepcopy((groups, states))

    def note_checkpoint(
        self, checkpoint: Settings, changes: Sequence[Change] | None
    ) -> None:
        """Record the loaded checkpoint, and the config's changes since, if known."""
        self._changes = changes
        self._stored_schedulers = copy.deepcopy(checkpoint.get('param_schedulers'))
        self._fresh_optimizer_reason = (
            None if 'optimizer' in checkpoint else 'no optimizer state'
        )

    def fit_optimizer(self, checkpoint: dict[str, Any]) -> None:
        """Refuse or drop a stored optimizer state that does not fit the config."""
        if self._initial_state is None or self._fresh_optimizer_reason:
            return
        reason = _optimizer_mismatch(
            checkpoint['optimizer'], self._runner.optim_wrapper
        )
        reason = reason or _optimizer_type_change(self._changes or ())
        if reason:
            if self._choice != 'config':
                raise CheckpointError(
                    f'cannot resume: the checkpoint has {reason} than the config. '
                    'Restore the old optim_wrapper, or start with a fresh optimizer '
                    "state: set resume_schedule='config' in train_cfg, or pass "
                    '--resume-schedule config.'
                )
            del checkpoint['optimizer']
            self._fresh_optimizer_reason = reason

    def choose(self, max_iters: int, schedulers: str | None) -> bool:
        """Choose the schedule, and return whether the caller must call ``replay``.

        If the checkpoint's schedule is chosen, this puts it in place.

        Args:
            max_iters: The length of the run that saved the checkpoint.
            schedulers: That run's scheduler config, as JSON, if it is known.
        """
        runner = self._runner
        if self._initial_state is None:  # `runner.resume` was called by hand
            if self._choice == 'config':
                raise CheckpointError(
                    "resume_schedule='config' needs the Runner to resume by itself. "
                    'Give it resume=True and load_from, in place of runner.resume().'
                )
            return False
        had_schedulers = bool(json.loads(schedulers or self._configured))
        lacks_schedulers = had_schedulers and self._stored_schedulers is None
        if self._fresh_optimizer_reason:
            runner.logger.warning(
                f'The checkpoint has {self._fresh_optimizer_reason}, so the '
                "optimizer's moments are lost. The learning rate is the config's at "
                'this iteration.'
            )
        elif lacks_schedulers or self._choice == 'config':
            runner.logger.info("The learning rate is the config's at this iteration.")
        else:
            self._check_scheduler_hook()
            self._follow_checkpoint(max_iters, schedulers, *self._initial_state)
            return False
        return True

    def replay(self, is_validated: bool) -> None:
        """Reset the config's schedule, and step it to the current iteration."""
        settings, states = self._initial_state or ((), ())
        for group, start in zip(self._groups(), settings):
            for key in [key for key in group if key.startswith('initial_')]:
                del group[key]
            group.update(start)
        for scheduler, state in zip(schedulers_of(self._runner), states):
            scheduler.__dict__ = dict(state, optimizer=scheduler.optimizer)
        history = self._runner.message_hub.get_info('omni/evaluation') or {}
        replay_schedule(self._runner, history.get('records', []), is_validated)

    def _check_scheduler_hook(self) -> None:
        """Refuse a change to a hook that is the schedule, since no state holds it."""
        hooks = (h for h in self._runner.hooks if isinstance(h, ParamSchedulerHook))
        if all(type(hook) is ParamSchedulerHook for hook in hooks):
            return
        for change in self._changes or ():
            if change.is_under('default_hooks.param_scheduler'):
                raise CheckpointError(
                    f'cannot resume: {change.path} went from {change.old} to '
                    f"{change.new}, and the checkpoint's schedule can be followed only "
                    f'with its own settings. Undo that change. {_HOW_TO_FOLLOW_CONFIG}'
                )

    def _follow_checkpoint(
        self,
        max_iters: int,
        schedulers: str | None,
        groups: list[Settings],
        states: list[Settings],
    ) -> None:
        runner = self._runner
        wrappers = optimizers_of(runner.optim_wrapper).values()
        keys = [key for wrapper in wrappers for key in wrapper.optimizer.defaults]
        changes = changed_settings(self._groups(), groups, keys)
        if 'lr' in changes and (runner.auto_scale_lr or {}).get('enable'):
            changes['lr'] += ', with auto_scale_lr'
        if schedulers is None:
            if arguments := changed_arguments(self._stored_schedulers, states):
                changes.update(arguments)
                self.followed = None
        elif not same_settings(schedulers, self._configured):
            changes[''] = (
                f'param_scheduler went from {schedulers} to {self._configured}'
            )
            self.followed = schedulers
            runner.param_schedulers = self._restore_schedulers(json.loads(schedulers))
        now = runner.max_iters
        if max_iters != now and (
            changes or changed_arguments(self._stored_schedulers, states)
        ):
            changes['length'] = f'the run went from {max_iters} to {now} iterations'
        if runner.iter > now:
            runner.logger.warning(
                f'The checkpoint is at iteration {runner.iter}, past the {now} of the '
                'config, so nothing is trained.'
            )
        elif changes:
            self._refuse_or_warn(
                f'since the checkpoint, {" and ".join(changes.values())}'
            )

    def _refuse_or_warn(self, difference: str) -> None:
        """Refuse a changed schedule if the user made no choice, or else warn of it.

        A restart with the same config as the last start is not refused: it goes on as
        that start did.
        """
        changes = self._changes
        is_new = changes is None or any(
            change.is_under(*_SCHEDULE_PATHS) for change in changes
        )
        if self._choice is None and is_new:
            raise CheckpointError(
                f'cannot resume: {difference}. Say whose schedule to follow, with '
                "resume_schedule='config' or 'checkpoint' in train_cfg, or with the "
                'flag --resume-schedule.'
            )
        self._runner.logger.warning(
            "Training goes on with the checkpoint's schedulers and optimizer settings, "
            f'though {difference}. {_HOW_TO_FOLLOW_CONFIG}'
        )

    def _restore_schedulers(self, configs: Any) -> Any:
        """Return the checkpoint's schedulers, shaped like ``param_schedulers``."""
        stored = self._stored_schedulers
        restored: dict[str, list[Any]] = {}
        for name, wrapper in optimizers_of(self._runner.optim_wrapper).items():
            cfgs = configs
            if name and isinstance(configs, Mapping) and 'type' not in configs:
                cfgs = configs[name]  # each optimizer has its own schedulers
            if not cfgs:
                restored[name] = []
                continue
            if isinstance(cfgs, Mapping):
                cfgs = [cfgs]
            states = stored[name] if name else stored
            restored[name] = [
                _restore_scheduler(cfg, state, wrapper)
                for cfg, state in zip(cfgs, states)
            ]
        return restored.get('', restored)

    def _groups(self) -> list[dict[str, Any]]:
        wrappers = optimizers_of(self._runner.optim_wrapper).values()
        return [group for wrapper in wrappers for group in wrapper.param_groups]


def _group_settings(group: Settings) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != 'params'}


def _restore_scheduler(cfg: Any, state: Settings, wrapper: object) -> Any:
    """Make a scheduler from its stored ``state``.

    Its ``__init__`` is skipped, since that would step the scheduler.
    """
    name = cfg['type'] if isinstance(cfg, Mapping) else cfg
    kind = PARAM_SCHEDULERS.get(name) or PARAM_SCHEDULERS.get(
        type_name(dict(type=name))
    )
    if kind is None:
        raise CheckpointError(
            f"cannot resume: the checkpoint's scheduler {name} is not registered. Add "
            f'its module to custom_imports. {_HOW_TO_FOLLOW_CONFIG}'
        )
    scheduler = kind.__new__(kind)
    scheduler.optimizer = wrapper
    scheduler.load_state_dict(state)
    return scheduler


def _optimizer_mismatch(stored: Settings, wrapper: OptimWrapper) -> str | None:
    """Return why the ``stored`` state does not fit ``wrapper``, or ``None``."""
    for name, single_wrapper in optimizers_of(wrapper).items():
        state = stored.get(name, {}) if name else stored
        if not (old_groups := state.get('param_groups')):
            return 'other optimizers' if name or len(stored) else None
        groups = single_wrapper.optimizer.param_groups
        # Leave out the flags, since each version of torch adds some.
        defaults = single_wrapper.optimizer.defaults.items()
        numbers = {k for k, v in defaults if not isinstance(v, (bool, type(None)))}
        if not numbers <= old_groups[0].keys():
            return 'another kind of optimizer'
        if [len(group['params']) for group in old_groups] != [
            len(group['params']) for group in groups
        ]:
            return 'other parameter groups'
    return None


def _optimizer_type_change(changes: Sequence[Change]) -> str | None:
    """Describe a change of the optimizer's type in the config, or return ``None``.

    The stored state does not show every such change: AdamW has Adam's settings.
    """
    for change in changes:
        is_type = change.path.endswith(('optimizer.type', 'optimizer.optimizer_type'))
        if is_type and not {change.old, change.new} & {None, 'ZeroRedundancyOptimizer'}:
            return f'another kind of optimizer ({change.old})'
    return None


def changed_settings(
    stored: Sequence[Settings], config: Sequence[Settings], keys: Sequence[str]
) -> dict[str, str]:
    """Describe each of ``keys`` whose initial value differs from the config's.

    Only the first parameter group that differs is described.
    """
    changes: dict[str, str] = {}
    for old, new in zip(stored, config):
        for key in (key for key in keys if key in old and key in new):
            was, now = (group.get(f'initial_{key}', group[key]) for group in (old, new))
            is_scheduled = key == 'betas' and 'initial_momentum' in {**old, **new}
            if fingerprint(was) != fingerprint(now) and not is_scheduled:
                changes.setdefault(key, f'{key} went from {was} to {now}')
    return changes


def changed_arguments(stored: Any, states: Sequence[Settings]) -> dict[str, str]:
    """Describe each scheduler argument that differs from the config's.

    This is for a stock loop's checkpoint. It does not name its schedulers, so they
    cannot be restored.
    """
    parts = stored.values() if isinstance(stored, Mapping) else [stored or []]
    old_states = [state for part in parts for state in part]
    if list(map(set, old_states)) != list(map(set, states)):
        raise CheckpointError(
            'cannot resume: the checkpoint is from a stock loop, and has other '
            f'schedulers than the config. Put those back. {_HOW_TO_FOLLOW_CONFIG}'
        )
    return {
        f'scheduler {key}': f"a scheduler's {key} went from {was} to {new[key]}"
        for old, new in zip(old_states, states)
        for key, was in old.items()
        if key[0] != '_'
        and key not in _RUNTIME_ATTRIBUTES
        and not callable(was)
        and was != new[key]
    }
