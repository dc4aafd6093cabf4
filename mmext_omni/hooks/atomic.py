"""Checkpoints that survive a kill, a full disk and a run that diverges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ..checkpointing.background import Chores
from ..checkpointing.finite import FiniteWeights
from ..checkpointing.out_dir import check_writable
from ..checkpointing.removals import DeferredRemovals
from ..checkpointing.snapshots import Snapshots
from ..checkpointing.writer import AtomicSaver


class AtomicCheckpointHook(CheckpointHook):
    """A ``CheckpointHook`` that writes atomically, and deletes only afterwards."""

    file_backend: Any
    last_ckpt: str | None
    background = resumable_best = False
    _runner: Runner = None

    @classmethod
    def take_over(cls, runner: Runner) -> None:
        """Make each ``CheckpointHook`` one of these. A subclass keeps its methods."""
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook) and not isinstance(hook, cls):
                kind = type(hook)
                bases = (cls,) if kind is CheckpointHook else (kind, cls)
                hook.__class__ = type(kind.__name__, bases, {})

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        # A resume may have nothing left to do but publish this one.
        hub = runner.message_hub
        if (last := hub.get_info('last_ckpt')) and not hub.get_info('interim_ckpt'):
            self.last_ckpt = last if self.file_backend.exists(last) else None
        self._runner = runner
        self._files = DeferredRemovals(self.file_backend, runner.work_dir)
        self._chores, self._weights = Chores(self.background), FiniteWeights(runner)
        self._snapshots = Snapshots(runner, self.background, self._files.are_local)
        check_writable(self.out_dir, self._files.are_local, self._snapshots.are_folders)

    def after_train(self, runner: Runner) -> None:
        self._finish_writing()
        super().after_train(runner)

    def _finish_writing(self) -> None:
        if self._runner is not None:
            self._chores.wait()

    def _save_checkpoint_with_step(
        self, runner: Runner | AtomicSaver, step: int, meta: dict[str, int]
    ) -> None:
        self._chores.wait()  # or the last save's removals would take what is noted now
        if self.max_keep_ckpts > 0 and step not in self.keep_ckpt_ids:
            if len(self.keep_ckpt_ids) == self.max_keep_ckpts:
                self._discard(self.filename_tmpl.format(self.keep_ckpt_ids.popleft()))
            self.keep_ckpt_ids.append(step)
            runner.message_hub.update_info('keep_ckpt_ids', list(self.keep_ckpt_ids))
        self._save(self.filename_tmpl.format(step), meta, interim=False)

    def _save_best_checkpoint(
        self, runner: Runner, metrics: Mapping[str, object]
    ) -> None:
        if self._runner is None or not self.save_best:  # the first is `runner.val()`
            return
        self._chores.wait()
        backend, self.file_backend = self.file_backend, self._files
        try:
            super()._save_best_checkpoint(self._saver(self.resumable_best), metrics)
        finally:
            self.file_backend = backend
        self._chores.add(self._files.carry_out)

    def _save(self, filename: str, meta: dict[str, int], interim: bool) -> None:
        self._chores.wait()
        hub = self._runner.message_hub
        if former := hub.get_info('interim_ckpt'):
            self._discard(former)
        path = self.file_backend.join_path(self.out_dir, filename)
        scheduled = not interim or path == self.last_ckpt
        hub.update_info('interim_ckpt', None if scheduled else filename)
        hub.update_info('last_ckpt', path)
        self._saver(resumable=interim).save_checkpoint(
            self.out_dir,
            filename,
            is_latest=True,
            file_client_args=self.file_client_args,
            save_optimizer=self.save_optimizer,
            save_param_scheduler=self.save_param_scheduler,
            meta=meta,
            by_epoch=self.by_epoch,
            backend_args=self.backend_args,
            **self.args,
        )
        self._chores.add(self._files.carry_out)
        if scheduled:
            self.last_ckpt = path

    def _saver(self, resumable: bool) -> AtomicSaver:
        parts = self._files, self._weights, self._snapshots, self._chores
        return AtomicSaver(self._runner, *parts, resumable)

    def _discard(self, filename: str) -> None:
        if is_main_process():
            self._files.remove(self._files.join_path(self.out_dir, filename))
