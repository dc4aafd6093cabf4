"""Writes checkpoints so that a kill, a full disk or a diverged run destroys none."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ..extension import CheckpointWriter, Write
from ..utils.errors import CheckpointError
from ..utils.files import commit, flush
from .divergence import FiniteWeights
from .paths import (
    NEXT_POINTER,
    POINTER,
    DeferredRemovals,
    check_writable,
    draft_name,
    put_in_place,
    remove,
)
from .writer import BackgroundWriter, checkpoint_writer


class AtomicCheckpointHook(CheckpointHook):
    """A ``CheckpointHook`` that writes atomically, and deletes only afterwards."""

    file_backend: Any
    last_ckpt: str | None
    background = resumable_best = False
    _runner: Runner = None

    @classmethod
    def take_over(cls, runner: Runner) -> None:
        """Add this class to each ``CheckpointHook``. A subclass keeps its methods."""
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook) and not isinstance(hook, cls):
                kind = type(hook)
                bases = (cls,) if kind is CheckpointHook else (kind, cls)
                hook.__class__ = type(kind.__name__, bases, {})

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        # A resume may have nothing left to do but publish the last checkpoint.
        hub = runner.message_hub
        last = hub.get_info('last_ckpt')
        if last and not hub.get_info('interim_ckpt'):
            self.last_ckpt = last if self.file_backend.exists(last) else None
        self._runner = runner
        self._files = DeferredRemovals(self.file_backend, runner.work_dir)
        self._background = BackgroundWriter(self.background)
        self._weights = FiniteWeights(runner)
        self._writer = checkpoint_writer(runner, self.background, self._files.are_local)
        check_writable(
            self.out_dir, self._files.are_local, self._writer.needs_all_ranks
        )

    def after_train(self, runner: Runner) -> None:
        self._finish_writing()
        super().after_train(runner)

    def _finish_writing(self) -> None:
        if self._runner is not None:
            self._background.wait()

    def _save_checkpoint_with_step(
        self, runner: Runner | AtomicSaver, step: int, meta: dict[str, int]
    ) -> None:
        # Wait first, or the last save would carry out the removals scheduled here.
        self._background.wait()
        if self.max_keep_ckpts > 0 and step not in self.keep_ckpt_ids:
            if len(self.keep_ckpt_ids) == self.max_keep_ckpts:
                self._discard(self.filename_tmpl.format(self.keep_ckpt_ids.popleft()))
            self.keep_ckpt_ids.append(step)
            runner.message_hub.update_info('keep_ckpt_ids', list(self.keep_ckpt_ids))
        self._save(self.filename_tmpl.format(step), meta, interim=False)

    def _save_best_checkpoint(
        self, runner: Runner, metrics: Mapping[str, object]
    ) -> None:
        # `_runner` is `None` under `runner.val()`, which does not train.
        if self._runner is None or not self.save_best:
            return
        self._background.wait()
        backend, self.file_backend = self.file_backend, self._files
        try:
            super()._save_best_checkpoint(self._saver(self.resumable_best), metrics)
        finally:
            self.file_backend = backend
        self._background.add(self._files.flush)

    def _save(self, filename: str, meta: dict[str, int], interim: bool) -> None:
        self._background.wait()
        hub = self._runner.message_hub
        if last_interim := hub.get_info('interim_ckpt'):
            self._discard(last_interim)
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
        self._background.add(self._files.flush)
        if scheduled:
            self.last_ckpt = path

    def _saver(self, resumable: bool) -> AtomicSaver:
        return AtomicSaver(
            self._runner,
            self._files,
            self._weights,
            self._writer,
            self._background,
            resumable,
        )

    def _discard(self, filename: str) -> None:
        if is_main_process():
            self._files.remove(self._files.join_path(self.out_dir, filename))


class AtomicSaver:
    """A stand-in for the Runner in ``CheckpointHook``, whose saves are atomic.

    Args:
        runner: The Runner.
        backend: The pending removals, which must spare each file that is written.
        weights: Checks the weights before each save.
        writer: Takes the snapshot that is saved.
        background: Runs the write.
        resumable: Save the optimizer and the schedulers, whatever the hook says.
    """

    def __init__(
        self,
        runner: Runner,
        backend: DeferredRemovals,
        weights: FiniteWeights,
        writer: CheckpointWriter,
        background: BackgroundWriter,
        resumable: bool,
    ) -> None:
        self._runner = runner
        self._backend = backend
        self._weights = weights
        self._writer = writer
        self._background = background
        self._resumable = resumable

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def save_checkpoint(
        self, out_dir: str, filename: str, is_latest: bool = False, **options: object
    ) -> None:
        """Save as the Runner does. ``is_latest`` also moves ``last_checkpoint``."""
        if self._resumable:
            has_schedulers = bool(self._runner.param_schedulers)
            options.update(save_optimizer=True, save_param_scheduler=has_schedulers)
        path = str(self._backend.join_path(out_dir, filename))
        self._background.wait()  # so that there is never a second copy in memory
        # Only a folder needs all ranks. A user's hook may save a file on rank 0 alone.
        self._weights.check(together=self._writer.needs_all_ranks)
        write = self._writer.snapshot(**options)
        shared_name = [draft_name()]
        if self._writer.needs_all_ranks:
            broadcast_object_list(shared_name)
        draft = Path(path).with_name(shared_name[0])
        self._background.add(
            partial(self._write, write, path, draft, is_latest, is_main_process())
        )
        self._backend.cancel(path)

    def _write(
        self, write: Write, path: str, draft: Path, is_latest: bool, is_main_rank: bool
    ) -> None:
        pointer = Path(self._runner.work_dir, NEXT_POINTER)
        is_remote = not self._backend.are_local
        try:
            # An object store shows an upload only once it is whole.
            write(path if is_remote else str(draft))
            if is_main_rank:
                if is_latest:
                    pointer.write_text(path)
                    flush(pointer)
                if not is_remote:
                    put_in_place(draft, Path(path))
                if is_latest:
                    commit(pointer, pointer.with_name(POINTER))
        except OSError as error:
            raise CheckpointError(
                f'cannot write {path} ({error}). The earlier checkpoints are intact: '
                'make room, or fix the folder, and resume.'
            ) from error
        finally:
            if is_main_rank:
                with suppress(OSError):
                    pointer.unlink(missing_ok=True)
                    remove(draft)
