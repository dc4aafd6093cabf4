"""Saves a run's config in its checkpoints, and handles a config that has changed."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ..compat.optim import has_built_optimizer
from ..compat.rows import stored_row
from ..compat.runner import awaits_resume, is_training, runner_calling
from ..evaluation.hook_sets import validation_datasets
from ..extension import RunnerHook
from ..sources.routes import routes_of
from ..state.format import peek_state, store_state
from ..toolboxes.common.datasets import INPUT_KEYS, leaves
from ..utils.settings import Settings, get_setting
from .best_scores import changed_sets, forget_best_files, rescore
from .config_changes import (
    Change,
    changes_between,
    given_config,
    stored_config,
    task_files,
)
from .lr_schedule import ResumedSchedule

_MOST_LISTED = 30
_ROWS_IN_DIGEST = 32


class ConfigHook(RunnerHook):
    """Saves the config in each checkpoint, and deals with its changes on a resume.

    Attributes:
        schedule: Chooses the learning rate of a resumed run. A train loop sets it.
        other_data: The sources whose images have changed since the checkpoint.
    """

    # After users' hooks, which may still change the optimizer or the checkpoint.
    priority = 'NORMAL'

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        savers = [
            hook
            for hook in runner.hooks
            if isinstance(hook, CheckpointHook) and hook.save_best
        ]
        self._best_keys = [key for hook in savers for key in hook.key_indicators]
        rules = [rule for hook in savers for rule in hook.rules]
        self._config = dict(given_config(runner), save_best=[*self._best_keys, *rules])
        self._task_files = task_files(routes_of(runner.model))
        self._digests: dict[str, Settings] | None = None
        self.schedule: ResumedSchedule | None = None
        self.other_data: set[str] = set()

    def before_run(self, runner: Runner) -> None:
        if self.schedule and has_built_optimizer(runner) and runner.iter == 0:
            self.schedule.note_start()

    def before_save_checkpoint(
        self, runner: Runner, checkpoint: dict[str, Any]
    ) -> None:
        if self.schedule is not None:
            state = dict(
                given=self._config,
                files=self._task_files,
                digests=self.dataset_digests(),
            )
            store_state(checkpoint, 'config', state)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        stored = stored_config(checkpoint)
        changes = changes_between(stored, self._config)
        is_resume = runner_calling(Runner.resume) is not None
        model_changes = [change for change in changes if change.alters_model]
        if model_changes and not is_resume and not is_training(runner):
            runner.logger.warning(
                'The checkpoint was trained with another model:'
                + _bullet_list(model_changes)
            )
        if self.schedule is None:
            return
        if is_resume and changes:
            runner.logger.info(f'The config has changed:{_bullet_list(changes)}')
            self._apply_changes(runner, checkpoint, changes)
        self.schedule.note_checkpoint(
            checkpoint, changes if is_resume and stored else None
        )
        if awaits_resume(runner):
            self.schedule.fit_optimizer(checkpoint)

    def _apply_changes(
        self, runner: Runner, checkpoint: dict[str, Any], changes: list[Change]
    ) -> None:
        stored_digests = peek_state(checkpoint, 'config').get('digests', {})
        changed_data = {
            stage: {
                name
                for name, digest in digests.items()
                if digest
                and stored_digests.get(stage, {}).get(name) not in (None, digest)
            }
            for stage, digests in self.dataset_digests().items()
        }
        if any(
            change.is_under('train_dataloader', 'train_cfg.sources')
            for change in changes
        ):
            self.other_data = changed_data['train']
        saver = 'default_hooks.checkpoint'
        if any(
            change.is_under('save_best', f'{saver}.save_best', f'{saver}.rule')
            for change in changes
        ):
            forget_best_files(checkpoint)
        factors = get_setting(self._config.get('val_cfg'), 'score')
        has_new_factors = any(change.is_under('val_cfg.score') for change in changes)
        sets = changed_sets(changes, changed_data['val'])
        for note in rescore(
            checkpoint, factors, sets, self._best_keys, has_new_factors
        ):
            runner.logger.info(note)

    def dataset_digests(self) -> dict[str, Settings]:
        """Return a digest of each source and validation set, computed only once."""
        runner = self.runner
        if self._digests is None:
            sets = {
                name or '': dataset
                for name, dataset in validation_datasets(runner).items()
            }
            by_stage = dict(train=runner.train_loop.datasets, val=sets)
            self._digests = {
                stage: {
                    name: digest_of_files(dataset, with_labels=stage == 'val')
                    for name, dataset in datasets.items()
                }
                for stage, datasets in by_stage.items()
            }
        return self._digests


def _bullet_list(changes: list[Change]) -> str:
    lines = [*map(str, changes[:_MOST_LISTED])]
    if len(changes) > _MOST_LISTED:
        lines.append(f'and {len(changes) - _MOST_LISTED} more')
    return ''.join(f'\n- {line}' for line in lines)


def digest_of_files(dataset: object, with_labels: bool) -> str | None:
    """Hash the names and sizes of a few images, or return ``None`` if it has none.

    ``with_labels`` adds their masks, and the annotation file.
    """
    keys = (*INPUT_KEYS, 'seg_map_path') if with_labels else INPUT_KEYS
    files = [
        (os.path.basename(path), _size(path))
        for leaf in leaves(dataset)
        if isinstance(leaf, BaseDataset) and len(leaf)
        for row in np.linspace(0, len(leaf) - 1, _ROWS_IN_DIGEST, dtype=int).tolist()
        for key, path in stored_row(leaf, row).items()
        if key in keys and isinstance(path, str)
    ]
    if not files:
        return None
    # Checkpoints store the digest, so the hashed text must not change.
    ann_sizes: list[int | None] | bool = False
    if with_labels:
        ann_sizes = [
            _size(str(getattr(leaf, 'ann_file', ''))) for leaf in leaves(dataset)
        ]
    return hashlib.sha256(repr((files, ann_sizes)).encode()).hexdigest()


def _size(path: str) -> int | None:
    with suppress(OSError):
        return os.path.getsize(path) if os.path.isfile(path) else None
    return None
