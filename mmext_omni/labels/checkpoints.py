"""Names a checkpoint's classes as it is saved, and matches them as it is loaded."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from ..toolboxes.common.keypoints import kind_of, names_in
from ..toolboxes.common.metainfo import CLASSES, metainfo_of
from ..utils.errors import CheckpointError, log, quote_some
from ..utils.settings import Settings
from .class_list import ClassList
from .entry import single_renames
from .run import RunClasses
from .stored import BY_TASK, IN_TRUE_ORDER, stored_metainfo
from .weights import ClassRows, Names

State = dict[str, Any]


class _Change(NamedTuple):
    """A task's ``old`` classes in a checkpoint, and its different ones in this run."""

    old: Names
    classes: ClassList


def describe_tasks(run: RunClasses, datasets: Mapping[str, object]) -> dict[str, Any]:
    """Return each task's metainfo: that of its main source, with the task's classes."""
    described = {}
    for source in run.training.sources:  # main's is the first
        if source.is_main_of_task:
            metainfo = metainfo_of(datasets[source.name])
            if classes := run.of_task(source.task):
                metainfo = classes.describe(metainfo or classes.main.metainfo)
            described[source.task] = metainfo or None
    return described


def store_names(meta: State, by_task: Settings, has_tasks: bool) -> None:
    """Write the result of ``describe_tasks`` into the ``meta`` of a checkpoint."""
    main = next(iter(by_task.values()))
    stock = meta.get('dataset_meta')
    # The Runner compares its `dataset_meta` at a resume, so keep that if it is right.
    if main and not (isinstance(stock, Mapping) and names_in(stock) == names_in(main)):
        meta['dataset_meta'] = main
    if has_tasks:
        meta[BY_TASK] = dict(by_task)
    meta[IN_TRUE_ORDER] = True


class LoadedCheckpoint:
    """A checkpoint that names its classes, on its way into a model.

    Args:
        checkpoint: A dict with ``meta`` and ``state_dict``. Its weights are edited.
        run: The run's classes.
        models: The model of each task.
        trains: Whether the weights will be trained. If they are only scored, all must
            fit.
    """

    def __init__(
        self,
        checkpoint: State,
        run: RunClasses,
        models: Mapping[str, nn.Module],
        trains: bool,
    ) -> None:
        self._meta, self._state = checkpoint['meta'], checkpoint['state_dict']
        self._run, self._models, self._trains = run, models, trains
        is_wrapped = all(key.startswith('module.') for key in self._state)
        self._root = 'module.' if is_wrapped else ''

    def check_resumes(self) -> None:
        """Refuse a resume with changed classes.

        The optimizer's state would not follow the change.
        """
        training = self._run.training
        for task in training.groups:
            if change := self._change(task, task != training.main_task, resumes=True):
                line = repr(list(change.old.names))
                if len(training.models) > 1:
                    line = f'{{{task!r}: {line}}}'
                raise CheckpointError(
                    f'cannot resume: {_difference(change)}. To go on as before, give '
                    f'train_cfg classes={line}. To start a new run from its weights, '
                    'use load_from without resume, which carries them over by name.'
                )

    def check_fits(self, task: str) -> None:
        """Refuse changed classes in a task whose weights are taken as they are."""
        if change := self._change(task, task != self._run.training.main_task):
            raise CheckpointError(
                f'{_difference(change)}. Give train_cfg '
                f'classes={list(change.old.names)}, or take the config that the run '
                'dumped into its work dir.'
            )

    def carry_over(self) -> None:
        """Move the rows of each task's classifier to the places of their classes."""
        main, *others = self._run.training.groups
        self.carry_over_to(main)
        main_keys = self._keys_of(main) if others else set()
        for task in others:
            prefix = self._root + self._run.training.models[task].key_prefix
            if any(key.startswith(prefix) for key in self._state):
                self._move_rows(task, self._state, prefix, by_task=True)
                continue
            # A plain checkpoint, whose keys go to this task unless main has them.
            keys = (self._keys_of(task) - main_keys) & self._state.keys()
            if part := {key: self._state[key] for key in keys}:
                self._move_rows(task, part, self._root, by_task=False)
                self._state.update(part)

    def carry_over_to(self, task: str) -> None:
        """Move the classifier's rows for ``task``, whose plain checkpoint this is."""
        self._move_rows(task, self._state, self._root, by_task=False)

    def _keys_of(self, task: str) -> set[str]:
        return {self._root + key for key in self._models[task].state_dict()}

    def _change(
        self, task: str, by_task: bool, resumes: bool = False
    ) -> _Change | None:
        classes = self._run.of_task(task) if self._run.follows_names(task) else None
        if classes is None:
            return None
        stored_task = task if by_task else None
        metainfo = stored_metainfo(self._meta, stored_task, classes.main, resumes)
        if metainfo is None or kind_of(metainfo) is not classes.kind:
            return None
        known, renames = set(classes.names), single_renames(classes.main_renames)
        names = tuple(
            name if name in known else renames.get(name) or name
            for name in names_in(metainfo) or ()
        )
        stuff = sum(trait['stuff'] for trait in CLASSES.traits(metainfo, {}).values())
        return None if names == classes.names else _Change(Names(names, stuff), classes)

    def _move_rows(self, task: str, state: State, prefix: str, by_task: bool) -> None:
        change = self._change(task, by_task)
        if change is None:
            return
        old, classes = change
        model = self._models[task]
        before, now = set(old.names), set(classes.names)
        added = [name for name in classes.names if name not in before]
        removed = [name for name in old.names if name not in now]
        rows = ClassRows(model, state, prefix, old, Names(classes.names, classes.stuff))
        if not self._trains and (not rows.is_complete or (added and removed)):
            raise CheckpointError(
                f'{_difference(change)}. To score it as it was trained, give train_cfg '
                f'classes={list(old.names)}, and rename with labels where the data has '
                'other words. If it is numbered as main is, give train_dataloader '
                "labels='own'."
            )
        if not before & now or not rows.keys:
            message = 'No rows go by name, and whatever has the right shape is loaded'
            message += f': {_difference(change)}.'
            if before & now:
                page = 'docs/reference/extending.md'
                log(f'{message} No layer of classes is known; see {page}.')
            else:
                log(message, logging.INFO)
            return
        if added and not self._trains:  # as training does, before it loads
            for name in dict.fromkeys(key.partition('.')[0] for key in rows.keys):
                getattr(model.get_submodule(name), 'init_weights', lambda: None)()
        rows.carry_over()
        layers = list(dict.fromkeys(key.rpartition('.')[0] for key in rows.keys))
        message = (
            f'The rows of {len(before & now):,} {classes.kind.plural} are carried over '
            f'by name, in {quote_some(layers, 4)}.'
        )
        if added:
            message += f' New: {quote_some(added)}.'
        if removed:
            message += f' Left behind: {quote_some(removed)}.'
        log(message, logging.INFO)


def _difference(change: _Change) -> str:
    return (
        f'the checkpoint has the {change.classes.kind.plural} '
        f'{quote_some(change.old.names)}, and this config has '
        f'{quote_some(change.classes.names)}'
    )
