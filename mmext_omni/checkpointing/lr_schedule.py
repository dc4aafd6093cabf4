"""The learning rate after a resume: wholly the checkpoint's, or wholly the config's."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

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
_SCHEDULE = (
    *('optim_wrapper', 'param_scheduler', 'auto_scale_lr'),
    *(f'train_cfg.{key}' for key in ('max_epochs', 'max_iters', 'epoch_length')),
)
_HOW_TO_FOLLOW_CONFIG = (
    "To follow the config, set resume_schedule='config' in train_cfg, or pass "
    '--resume-schedule config.'
)
#: What a scheduler changes as it runs, or takes from the optimizer.
_RUNNING = {'last_step', 'best', 'num_bad_epochs', 'cooldown_counter', 'base_values'}


class ResumedSchedule:
    """The Runner would load the checkpoint's numbers into the config's schedulers.

    Args:
        runner: Its schedulers must not have been built yet.
        choice: One of ``SCHEDULE_CHOICES``, or ``None`` to refuse a schedule that has changed.
    """

    def __init__(self, runner: Runner, choice: str | None) -> None:
        check_choice('resume_schedule', choice, (*SCHEDULE_CHOICES, None))
        self._runner, self._choice = runner, choice
        self._configured = fingerprint(runner.param_schedulers)
        #: The config of the schedulers that the run follows, as JSON, if known.
        self.followed: str | None = self._configured
        #: The optimizers' settings and the schedulers' states at iteration 0.
        self._start: tuple[list[Settings], list[Settings]] | None = None
        self._stored_schedulers: Any = None
        #: Why the optimizer starts afresh, if it does.
        self._lacks: str | None = None
        self._changes: Sequence[Change] | None = None

    def note_start(self) -> None:
        """Call once the optimizer and the schedulers are built, and nothing loaded."""
        groups: list[Settings] = [_settings(group) for group in self._groups()]
        states = [one.state_dict() for one in schedulers_of(self._runner)]
        self._start = copy.deepcopy((groups, states))

    def note_checkpoint(
        self, checkpoint: Settings, changes: Sequence[Change] | None
    ) -> None:
        """Call with what is being loaded, and the config's changes since, if known."""
        self._changes = changes
        self._stored_schedulers = copy.deepcopy(checkpoint.get('param_schedulers'))
        self._lacks = None if 'optimizer' in checkpoint else 'no optimizer state'

    def fit_optimizer(self, checkpoint: dict[str, Any]) -> None:
        """Refuse, or take out, an optimizer state that is not for the config's."""
        if self._start is None or self._lacks:
            return
        reason = misfit(checkpoint['optimizer'], self._runner.optim_wrapper)
        if reason := reason or other_kind(self._changes or ()):
            if self._choice != 'config':
                raise CheckpointError(
                    f'cannot resume: the checkpoint has {reason} than the config. '
                    'Restore the old optim_wrapper, or start with a fresh optimizer '
                    "state: set resume_schedule='config' in train_cfg, or pass "
                    '--resume-schedule config.'
                )
            del checkpoint['optimizer']
            self._lacks = reason

    def choose(self, max_iters: int, schedulers: str | None) -> bool:
        """Put the checkpoint's schedule in place, or say that it is to be replayed.

        Args:
            max_iters: The length of the run that saved it.
            schedulers: Their config in that run, as JSON, if it is known.
        """
        runner = self._runner
        if self._start is None:  # `runner.resume` was called by hand
            if self._choice == 'config':
                raise CheckpointError(
                    "resume_schedule='config' needs the Runner to resume by itself. "
                    'Give it resume=True and load_from, in place of runner.resume().'
                )
            return False
        had_schedulers = json.loads(schedulers or self._configured)
        lacks_schedulers = had_schedulers and self._stored_schedulers is None
        if self._lacks:
            runner.logger.warning(
                f"The checkpoint has {self._lacks}, so the optimizer's moments are "
                "lost. The learning rate is the config's at this iteration."
            )
        elif lacks_schedulers or self._choice == 'config':
            runner.logger.info("The learning rate is the config's at this iteration.")
        else:
            self._follow_checkpoint(max_iters, schedulers, *self._start)
            return False
        return True

    def replay(self, is_validated: bool) -> None:
        """Start the config's schedule afresh, and then ``replay_schedule``."""
        settings, states = self._start or ((), ())
        for group, start in zip(self._groups(), settings):
            for key in [key for key in group if key.startswith('initial_')]:
                del group[key]
            group.update(start)
        for scheduler, state in zip(schedulers_of(self._runner), states):
            scheduler.__dict__ = dict(state, optimizer=scheduler.optimizer)
        history = self._runner.message_hub.get_info('omni/evaluation') or {}
        replay_schedule(self._runner, history.get('records', []), is_validated)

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
                changes, self.followed = {**changes, **arguments}, None
        elif not same_settings(schedulers, self._configured):
            changes[''] = (
                f'param_scheduler went from {schedulers} to {self._configured}'
            )
            self.followed = schedulers
            runner.param_schedulers = self._revive(json.loads(schedulers))
        if max_iters != (now := runner.max_iters) and (
            changes or changed_arguments(self._stored_schedulers, states)
        ):
            changes['length'] = f'the run went from {max_iters} to {now} iterations'
        if runner.iter > now:
            runner.logger.warning(
                f'The checkpoint is at iteration {runner.iter}, past the {now} of the '
                'config, so nothing is trained.'
            )
        elif changes:
            self._meet(f'since the checkpoint, {" and ".join(changes.values())}')

    def _meet(self, difference: str) -> None:
        """A restart under the config of the last start goes on as that one did."""
        changes = self._changes
        is_new = changes is None or any(one.is_under(*_SCHEDULE) for one in changes)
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

    def _revive(self, configs: Any) -> Any:
        """The checkpoint's own, in the form of ``runner.param_schedulers``."""
        stored, wrappers = (
            self._stored_schedulers,
            optimizers_of(self._runner.optim_wrapper),
        )
        revived = {}
        for name, wrapper in wrappers.items():
            is_by_name = name and isinstance(configs, Mapping) and 'type' not in configs
            own = (configs[name] if is_by_name else configs) or []
            states = (stored[name] if name else stored) if own else []
            own = [own] if isinstance(own, Mapping) else own
            revived[name] = [_revived(*pair, wrapper) for pair in zip(own, states)]
        return revived.get('', revived)

    def _groups(self) -> list[dict[str, Any]]:
        wrappers = optimizers_of(self._runner.optim_wrapper).values()
        return [group for wrapper in wrappers for group in wrapper.param_groups]


def _settings(group: Settings) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != 'params'}


def _revived(cfg: Any, state: Settings, wrapper: object) -> Any:
    """Not built, since a scheduler's first act is to step."""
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


def misfit(stored: Settings, wrapper: OptimWrapper) -> str | None:
    """Why the ``stored`` state cannot be that of ``wrapper``, if it cannot."""
    for name, one in optimizers_of(wrapper).items():
        if not (old := (stored.get(name, {}) if name else stored).get('param_groups')):
            return 'other optimizers' if name or len(stored) else None
        groups = one.optimizer.param_groups
        # Not its switches, of which each version of torch has more.
        defaults = one.optimizer.defaults.items()
        numbers = {k for k, v in defaults if not isinstance(v, (bool, type(None)))}
        if not numbers <= old[0].keys():
            return 'another kind of optimizer'
        if [len(g['params']) for g in old] != [len(g['params']) for g in groups]:
            return 'other parameter groups'
    return None


def other_kind(changes: Sequence[Change]) -> str | None:
    """Notice a kind that has the same settings, as AdamW has Adam's."""
    for change in changes:
        is_kind = change.path.endswith(('optimizer.type', 'optimizer.optimizer_type'))
        names = {change.old, change.new} if is_kind else set()
        if names and not names & {None, 'ZeroRedundancyOptimizer'}:
            return f'another kind of optimizer ({change.old})'
    return None


def changed_settings(
    stored: Sequence[Settings], config: Sequence[Settings], keys: Sequence[str]
) -> dict[str, str]:
    """By key, the first group in which it started otherwise than the config says."""
    changes: dict[str, str] = {}
    for old, new in zip(stored, config):
        for key in (key for key in keys if key in old and key in new):
            was, now = (one.get(f'initial_{key}', one[key]) for one in (old, new))
            is_scheduled = key == 'betas' and 'initial_momentum' in {**old, **new}
            if fingerprint(was) != fingerprint(now) and not is_scheduled:
                changes.setdefault(key, f'{key} went from {was} to {now}')
    return changes


def changed_arguments(stored: Any, states: Sequence[Settings]) -> dict[str, str]:
    """For a stock checkpoint, which names no scheduler, so that none can be revived."""
    parts = stored.values() if isinstance(stored, Mapping) else [stored or []]
    olds = [one for part in parts for one in part]
    if list(map(set, olds)) != list(map(set, states)):
        raise CheckpointError(
            'cannot resume: the checkpoint is from a stock loop, and has other '
            f'schedulers than the config. Put those back. {_HOW_TO_FOLLOW_CONFIG}'
        )
    return {
        f'scheduler {key}': f"a scheduler's {key} went from {was} to {new[key]}"
        for old, new in zip(olds, states)
        for key, was in old.items()
        if key[0] != '_'
        and key not in _RUNNING
        and not callable(was)
        and was != new[key]
    }
