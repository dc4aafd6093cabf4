"""Takes what a checkpoint is to hold, so that it can be written then or later."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import is_main_process
from mmengine.runner import Runner, save_checkpoint

from ..compat.optim import gathered_for_saving
from ..compat.runner import checkpoint_of
from ..sharded import Sharded
from .shards import Place, ShardedCheckpoint, put, sharded_in

#: Writes it to a path. On a rank that has no part in that, it does nothing.
Write = Callable[[str], None]


class Snapshots:
    """Building one is a collective, and so is each ``take``.

    Args:
        runner: The Runner.
        detached: Copy everything, since training goes on before it is written.
        is_local: Whether it is written to a file system, and not through a backend.
    """

    def __init__(self, runner: Runner, detached: bool, is_local: bool) -> None:
        self._runner, self._detached, self._is_local = runner, detached, is_local
        self.are_folders = isinstance(runner.model, Sharded)
        # Its own, since it is used beside training's collectives.
        self._group: Any = dist.new_group(backend='gloo') if self.are_folders else None

    def take(self, **options: Any) -> Write:
        """``options`` are those of ``Runner.save_checkpoint``."""
        runner = self._runner
        if not (self._detached or self.are_folders):
            return partial(self._save_now, options)
        with self._gathered(options):
            checkpoint = checkpoint_of(runner, **options)
        if self.are_folders:
            part = self._own_part(checkpoint, options.get('save_optimizer', True))
            return lambda path: part.write(Path(path), self._group)
        return partial(_save_copy, copy.deepcopy(checkpoint), options, self._is_local)

    @contextmanager
    def _gathered(self, options: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            if options.get('save_optimizer', True):
                stack.enter_context(gathered_for_saving(self._runner.optim_wrapper))
            if isinstance(model := self._runner.model, Sharded):
                model.is_being_saved = True
                stack.callback(setattr, model, 'is_being_saved', False)
            yield

    def _save_now(self, options: dict[str, Any], path: str) -> None:
        folder, _, name = path.rpartition('/')
        with self._gathered(options):
            self._runner.save_checkpoint(folder, name, **options)

    def _own_part(self, rest: Any, with_optimizer: bool) -> ShardedCheckpoint:
        model, wrapper = self._runner.model, self._runner.optim_wrapper
        weights, whole = model.module.state_dict(keep_vars=True), rest
        if not is_main_process():
            optimizer = wrapper.state_dict() if with_optimizer else {}
            whole = dict(state_dict=weights, optimizer=optimizer)
        tensors = {place: one.detach() for place, one in sharded_in(whole)}
        groups = wrapper.optimizer.param_groups
        ordered = (parameter for group in groups for parameter in group['params'])
        owners: dict[Place, Any] = {('state_dict', k): v for k, v in weights.items()}
        owners.update({('optimizer', 'state', n): p for n, p in enumerate(ordered)})
        scalars = [p for p in tensors if owners.get(p[:3]) in model.scalars]
        for place in tensors if rest else ():
            put(rest, place, None)
        if self._detached:
            tensors = {p: one.to('cpu', copy=True) for p, one in tensors.items()}
            rest = copy.deepcopy(rest)
        return ShardedCheckpoint(tensors, scalars, rest)


def _save_copy(
    checkpoint: Any, options: dict[str, Any], is_local: bool, path: str
) -> None:
    if checkpoint is None:
        return
    if not is_local:
        backend = {
            key: options.get(key) for key in ('file_client_args', 'backend_args')
        }
        save_checkpoint(checkpoint, path, **backend)
        return
    # Straight to the file. mmengine would make two more copies, and hold the GIL.
    with open(path, 'wb') as file:
        torch.save(checkpoint, file)
