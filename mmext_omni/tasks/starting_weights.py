"""The weights that an ``OmniModel`` starts from: initialised, or loaded."""

from __future__ import annotations

import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.runner.checkpoint import load_state_dict
from torch import nn
from torch.nn.parameter import is_lazy

from ..compat.runner import runner_calling, will_resume
from ..sources.routes import Task
from ..state.shards import read_checkpoint
from ..utils.errors import CheckpointError, error_context
from .config import task_generators
from .module_view import key_of
from .own_norms import OwnNorms
from .trained_settings import TrainedSettings
from .tying import Ties

State = dict[str, Any]


class StartingWeights:
    """Initialises and loads the tasks. Only the main task writes to tied weights.

    Args:
        whole: The ``OmniModel``.
        tasks, models: By name, the main task first.
        ties: The weights that the tasks share.
        norms: The tasks' and then the sources' statistics, by their paths in ``whole``.
    """

    def __init__(
        self,
        whole: nn.Module,
        tasks: Mapping[str, Task],
        models: Mapping[str, BaseModel],
        ties: Ties,
        norms: Mapping[str, OwnNorms],
    ) -> None:
        self._whole, self._models = whole, models
        self._ties, self._norms = ties, norms
        self.trained_settings = TrainedSettings(ties)
        self._main, *self._others = models
        self._prefixes = {name: tasks[name].key_prefix for name in self._others}
        self._files = {n: task.load_from for n, task in tasks.items() if task.load_from}
        self._is_done = False
        #: By the path of a task's statistics, what its ``load_from`` had: the keys of
        #: the tied weights, their checksum, and those statistics.
        self._in_files: dict[str, tuple[Collection[str], int, State]] = {}
        #: By task, the unshared parameters that the last loaded checkpoint lacked.
        self.lacking: dict[str, list[str]] = {}
        #: A callback that may edit a task's ``load_from`` checkpoint before the load.
        self.adapt: Callable[[str, State], None] | None = None

    def __getstate__(self) -> dict[str, object]:
        return dict(vars(self), adapt=None)  # a copy leaves the Runner behind

    def initialise(self) -> None:
        """Initialise the weights as each task's ``init_cfg`` and ``load_from`` say."""
        self._models[self._main].init_weights()
        for task in self._others:
            with task_generators(task), self._ties.protected_from(task):
                self._models[task].init_weights()
        # A resume reads only the files of tasks that its checkpoint lacks. The other
        # files may be gone.
        runner = runner_calling(Runner.train)
        resumes = runner is not None and will_resume(runner)
        if not resumes:
            for task in self._files:
                self._load_task_file(task)
        main_state = self._models[self._main].state_dict()
        for path, norms in self._norms.items():
            norms.reset()
            own = self._statistics_from_file(path, main_state, '')
            norms.layers.load_state_dict(own, strict=False)
        self._is_done = not resumes

    def unloaded_keys(self, task: str) -> list[str]:
        """List the task's parameters, shared or not, that the checkpoint lacked."""
        shared = tuple(f'{path}.' for path in self._ties.paths[task])
        of_shared = [
            k for k in self.lacking.get(self._main, ()) if k.startswith(shared)
        ]
        return [*self.lacking.get(task, ()), *of_shared]

    def complete(self, state: State, prefix: str) -> None:
        """Add the other tasks' keys to a ``state`` being loaded, if it lacks them."""
        prefixes = {
            task: prefix + key_prefix for task, key_prefix in self._prefixes.items()
        }
        absent = {
            task: task_prefix
            for task, task_prefix in prefixes.items()
            if not any(key.startswith(task_prefix) for key in state)
        }
        self._move_keys_to_tasks(state, prefix, absent)
        check_some_match('the checkpoint', state, self._whole, prefix)
        self.trained_settings.check(state, prefix, self._held_by(state, prefix, absent))
        for task in filter(self._files.__contains__, absent):
            if not self._is_done:  # as in a test, which initialises nothing
                self._load_task_file(task)
            state.update(self._task_module(task).state_dict(prefix=absent[task]))
        for task, task_prefix in {self._main: prefix, **prefixes}.items():
            self.lacking[task] = lacking(state, self._task_module(task), task_prefix)
        keys = {id(buffer): prefix + key for key, buffer in self._whole.named_buffers()}
        for path, norms in self._norms.items():
            own = self._statistics_from_file(path, state, prefix)
            for key, value in {**norms.starting_from(state, keys), **own}.items():
                state.setdefault(f'{prefix}{path}.{key}', value)
        self._is_done = True

    def _held_by(self, state: State, prefix: str, absent: Collection[str]) -> list[str]:
        """List the tasks of which ``state`` has tied weights, and weights of their own.

        A hook may load less, as mmdet's ``SyncNormHook`` loads only the norm layers.
        """
        return [
            task
            for task in self._others
            if all(prefix + key in state for key in self._ties.weights(task))
            and not (task in absent and self._task_module(task).state_dict())
        ]

    def _statistics_from_file(self, path: str, weights: State, prefix: str) -> State:
        """Return a task's ``load_from``'s statistics, if it had these tied ``weights``.

        Those of other weights would not fit, so the main task's are taken.
        """
        keys, checksum, statistics = self._in_files.get(path, ((), None, {}))
        return statistics if _checksum(weights, keys, prefix) == checksum else {}

    def _move_keys_to_tasks(
        self, state: State, prefix: str, prefixes: Mapping[str, str]
    ) -> None:
        """Move the keys that the main task lacks to the other tasks that have them."""
        main_state = self._models[self._main].state_dict()
        moves = [
            (prefix + key, task_prefix + key)
            for task, task_prefix in prefixes.items()
            for key in matching(state, self._task_module(task), prefix)
            if key not in main_state
        ]
        state.update({new: state[old] for old, new in moves})
        for old, _ in moves:
            state.pop(old, None)

    def _task_module(self, task: str) -> nn.Module:
        if task == self._main:
            return self._models[task]
        return dict(self._whole.get_submodule('tasks').named_children())[key_of(task)]

    def _load_task_file(self, task: str) -> None:
        subject = f'task {task!r}: load_from={self._files[task]!r}'
        with error_context(subject):
            checkpoint = read_checkpoint(self._files[task])
            if self.adapt is not None:
                self.adapt(task, checkpoint)
        state = weights_in(checkpoint)
        check_some_match(
            f'{subject}, which load_from=None leaves out,',
            state,
            self._task_module(task),
        )
        with self._ties.protected_from(task):
            load_state_dict(self._models[task], state)
        for path, norms in self._norms.items():
            if norms is self._ties.norms.get(task):
                keys = list(self._ties.weights(task))
                self._in_files[path] = (
                    keys,
                    _checksum(state, keys),
                    norms.taken_from(state),
                )


def _checksum(state: State, keys: Collection[str], prefix: str = '') -> int:
    checksum = 0
    for tensor in (state[prefix + key] for key in keys if prefix + key in state):
        checksum = zlib.crc32(tensor.detach().float().cpu().numpy().tobytes(), checksum)
    return checksum


def weights_in(checkpoint: Mapping[str, Any]) -> State:
    """Return a checkpoint's weights, as the Runner would load them."""
    stored = checkpoint.get('state_dict', checkpoint)
    weights: Any = OrderedDict(
        (k.removeprefix('module.'), v) for k, v in stored.items()
    )
    vars(weights).update(getattr(stored, '__dict__', {}))  # the layers' versions
    return weights


def matching(state: State, module: nn.Module, prefix: str = '') -> list[str]:
    """List the keys of ``module`` that ``state`` has, with the same shape."""
    return [
        key
        for key, value in module.state_dict().items()
        if getattr(state.get(prefix + key), 'shape', ()) == getattr(value, 'shape', ())
        and prefix + key in state
    ]


def lacking(state: State, module: nn.Module, prefix: str) -> list[str]:
    """List the parameters of ``module`` that loading ``state`` would not change."""

    def shape(tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.shape) or (1,)  # as FSDP keeps a scalar

    return [
        key
        for key, value in module.named_parameters()
        if prefix + key not in state
        or not (is_lazy(value) or shape(state[prefix + key]) == shape(value))
    ]


def check_some_match(
    what: str, state: State, module: nn.Module, prefix: str = ''
) -> None:
    """Refuse a ``state`` in which no weight fits ``module``."""
    if matching(state, module, prefix):
        return
    if expected := module.state_dict():
        found = f'begin with {next(iter(state))!r}' if state else 'are none'
        raise CheckpointError(
            f"{what} matches nothing: its keys {found}, and the model's with "
            f'{next(iter(expected))!r}. Name a checkpoint of this model. For the '
            'weights of one part, give that part '
            "init_cfg=dict(type='Pretrained', ...)."
        )
