"""Puts a run's config into its checkpoints, and meets a config that has changed."""

from __future__ import annotations

from functools import partial
from typing import Any

from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from ..checkpointing.best_scores import changed_sets, forget_best_files, rescore
from ..checkpointing.format import peek_state, store_state
from ..checkpointing.given import (
    Change,
    changes_between,
    given_config,
    stored_config,
    task_files,
)
from ..checkpointing.samples import digest_of_files
from ..compat.runner import built_train_loop, is_training, runner_calling
from ..evaluation.observed import validation_datasets
from ..settings import Settings, setting
from ..sources.routes import routes_of
from .single import single_hook

_MOST_LISTED = 30


class ConfigHook(Hook):
    """Registered by the Omni loops, once for a Runner.

    Attributes:
        changes: Those since the resumed checkpoint; ``None`` if that does not tell.
        other_data: The sources that have been given other images since.
    """

    # Before any other hook reads the scores in a checkpoint.
    priority = 'HIGHEST'

    def __init__(self, runner: Runner) -> None:
        savers = [
            h for h in runner.hooks if isinstance(h, CheckpointHook) and h.save_best
        ]
        self._best_keys = [key for hook in savers for key in hook.key_indicators]
        rules = [rule for hook in savers for rule in hook.rules]
        self._given = dict(given_config(runner), save_best=[*self._best_keys, *rules])
        self._files = task_files(routes_of(runner.model))
        self._digests: dict[str, Settings] | None = None
        self.changes: list[Change] | None = None
        self.other_data: set[str] = set()

    @classmethod
    def of(cls, runner: Runner) -> ConfigHook:
        """Return that of ``runner``, which gets one if it has none."""
        return single_hook(runner, cls, partial(cls, runner))

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        if hasattr(built_train_loop(runner), 'datasets'):
            state = dict(
                given=self._given, files=self._files, digests=self._digests_of(runner)
            )
            store_state(checkpoint, 'config', state)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        stored = stored_config(checkpoint)
        changes = changes_between(stored, self._given)
        if runner_calling(Runner.resume) is None:
            of_model = [x for x in changes if x.alters_model]
            if of_model and not is_training(runner):
                runner.logger.warning(
                    f'The checkpoint was trained with another model:{_listed(of_model)}'
                )
        elif stored and hasattr(built_train_loop(runner), 'datasets'):
            self.changes = changes
            if changes:
                runner.logger.info(f'The config has changed:{_listed(changes)}')
                self._meet(runner, checkpoint, changes)

    def _meet(
        self, runner: Runner, checkpoint: dict[str, Any], changes: list[Change]
    ) -> None:
        before = peek_state(checkpoint, 'config').get('digests', {})
        other = {
            stage: {
                name
                for name, digest in digests.items()
                if digest and before.get(stage, {}).get(name) not in (None, digest)
            }
            for stage, digests in self._digests_of(runner).items()
        }
        if any(x.is_under('train_dataloader', 'train_cfg.sources') for x in changes):
            self.other_data = other['train']
        saver = 'default_hooks.checkpoint'
        if any(
            x.is_under('save_best', f'{saver}.save_best', f'{saver}.rule')
            for x in changes
        ):
            forget_best_files(checkpoint)
        factors = setting(self._given.get('val_cfg'), 'score')
        is_new = any(change.is_under('val_cfg.score') for change in changes)
        sets = changed_sets(changes, other['val'])
        for note in rescore(checkpoint, factors, sets, self._best_keys, is_new):
            runner.logger.info(note)

    def before_train(self, runner: Runner) -> None:
        if hasattr(runner.train_loop, 'datasets'):
            self._digests_of(runner)  # before any hook swaps a dataset

    def _digests_of(self, runner: Runner) -> dict[str, Settings]:
        if self._digests is None:
            sets = {k or '': v for k, v in validation_datasets(runner).items()}
            self._digests = {
                stage: {
                    name: digest_of_files(one, stage == 'val')
                    for name, one in datasets.items()
                }
                for stage, datasets in dict(
                    train=runner.train_loop.datasets, val=sets
                ).items()
            }
        return self._digests


def _listed(changes: list[Change]) -> str:
    lines = [*map(str, changes[:_MOST_LISTED])]
    lines += [f'and {len(changes) - len(lines)} more'] * (len(changes) > len(lines))
    return ''.join(f'\n- {line}' for line in lines)
