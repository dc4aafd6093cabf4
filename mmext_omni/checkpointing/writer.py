"""The checkpoint hook's file operations, in an order that a kill cannot spoil."""

from __future__ import annotations

import tempfile
from pathlib import Path

from mmengine.dist import is_main_process
from mmengine.fileio import LocalBackend
from mmengine.runner import Runner

from ..errors import CheckpointError, ConfigError, log
from ..files import commit, flush, replacing

POINTER = 'last_checkpoint'
_NEXT_POINTER = '.last_checkpoint.next'
# One name for all, so that the next save overwrites what a kill left.
_DRAFT = '.checkpoint.partial'


class AtomicSaver:
    """What ``CheckpointHook`` uses of a Runner, with a save that is all or nothing.

    Args:
        runner: The Runner.
        backend: Is told of each file that is written.
        resumable: Save the optimizer and the schedulers, whatever the hook says.
    """

    def __init__(
        self, runner: Runner, backend: DeferredRemovals, resumable: bool
    ) -> None:
        self._runner, self._backend, self._resumable = runner, backend, resumable
        self.logger, self.message_hub = runner.logger, runner.message_hub
        self.epoch, self.iter = runner.epoch, runner.iter

    def save_checkpoint(
        self, out_dir: str, filename: str, is_latest: bool = False, **options: object
    ) -> None:
        """Save as the Runner does. ``is_latest`` also moves ``last_checkpoint``."""
        if not is_main_process():  # it writes nothing, but may have a part to add
            self._runner.save_checkpoint(out_dir, filename, **options)
            return
        if self._resumable:
            has_schedulers = bool(self._runner.param_schedulers)
            options.update(save_optimizer=True, save_param_scheduler=has_schedulers)
        path = str(self._backend.join_path(out_dir, filename))
        pointer = Path(self._runner.work_dir, _NEXT_POINTER)
        try:
            if '://' in path:  # an object store shows an upload only once it is whole
                self._runner.save_checkpoint(out_dir, filename, **options)
                _announce(path, pointer, is_latest)
            else:
                with replacing(Path(path), _DRAFT) as draft:
                    self._runner.save_checkpoint(
                        str(draft.parent), draft.name, **options
                    )
                    _announce(path, pointer, is_latest)
        except OSError as error:
            pointer.unlink(missing_ok=True)
            raise CheckpointError(
                f'cannot write {path} ({error}). The earlier checkpoints are intact: '
                'make room, or mend the folder, and resume.'
            ) from error
        if is_latest:
            commit(pointer, pointer.with_name(POINTER))
        self._backend.spare(path)


def check_writable(out_dir: str) -> None:
    """Refuse now a folder in which the first save would fail."""
    try:
        if '://' not in str(out_dir):
            Path(out_dir).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out_dir).close()
    except OSError as error:
        raise ConfigError(
            f"cannot write checkpoints to {out_dir} ({error}). Mend the hook's out_dir."
        ) from error


def _announce(path: str, pointer: Path, is_latest: bool) -> None:
    if is_latest:
        pointer.write_text(path)
        flush(pointer)


def has_latest_checkpoint(work_dir: str) -> bool:
    """Whether a resume will find a ``last_checkpoint`` in ``work_dir``."""
    return Path(work_dir, POINTER).exists() or _lacks_only_pointer(work_dir)


def finish_interrupted_save(work_dir: str) -> None:
    """Move ``last_checkpoint`` on, if a kill came between the file and the pointer."""
    pointer = Path(work_dir, _NEXT_POINTER)
    if _lacks_only_pointer(work_dir):
        commit(pointer, pointer.with_name(POINTER))
    pointer.unlink(missing_ok=True)


def _lacks_only_pointer(work_dir: str) -> bool:
    pointer = Path(work_dir, _NEXT_POINTER)
    if not pointer.exists():
        return False
    saved = Path(pointer.read_text())
    return saved.is_file() and not (saved.parent / _DRAFT).exists()


class DeferredRemovals:
    """What ``CheckpointHook`` uses of a file backend. Removals await ``carry_out``."""

    def __init__(self, backend: LocalBackend) -> None:
        self._backend = backend
        self.join_path = backend.join_path
        self.isfile, self.isdir = backend.isfile, backend.isdir
        self._doomed: list[str] = []

    def remove(self, path: str) -> None:
        """Note that ``path`` is to go."""
        self._doomed.append(str(path))

    rmtree = remove

    def spare(self, path: str) -> None:
        """Keep ``path`` after all, since it has been written anew."""
        self._doomed = [doomed for doomed in self._doomed if doomed != path]

    def carry_out(self) -> None:
        """Remove what was noted. What cannot be removed is tried again next time."""
        doomed, self._doomed = self._doomed, []
        for path in doomed:
            try:
                if self._backend.isfile(path):
                    self._backend.remove(path)
                elif self._backend.isdir(path):
                    self._backend.rmtree(path)
            except OSError as error:
                log(f'Cannot delete {path} ({error}). The next save tries again.')
                self._doomed.append(path)
