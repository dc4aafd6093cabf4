"""Lets tasks take each other's outputs, where tied modules would compute the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from mmengine.utils import apply_to
from torch import Tensor, nn

from ..tasks.differences import setting_differences
from ..tasks.model import OmniModel
from ..tasks.module_view import find_module
from ..utils.patching import intercepting


class OnePass:
    """Finds the largest tied modules in which tasks' settings and statistics agree.

    So a segmentor that dilates ResNet's last stages still shares the first ones.

    Args:
        model: In evaluation mode, with its final weights.
        sources: For each task that will run, the source whose statistics it has.
    """

    def __init__(self, model: OmniModel, sources: Mapping[str, str | None]) -> None:
        self._models = {task: model.task_models[task] for task in sources}
        self._buffers = {}
        for task, source in sources.items():
            with model.serving(source):
                buffers = self._models[task].named_buffers(remove_duplicate=False)
                self._buffers[task] = {key: one.clone() for key, one in buffers}
        tied = model.ties.paths
        self._groups: list[_Group] = []
        for path in dict.fromkeys(path for task in sources for path in tied[task]):
            tasks = [t for t in sources if path in tied[t] or t == model.routes.main]
            self._search(path, tasks)

    def _search(self, path: str, tasks: Sequence[str]) -> None:
        found = {task: find_module(self._models[task], path) for task in tasks}
        modules = {
            t: m for t, m in found.items() if m is not None and list(m.parameters())
        }
        alike: dict[str, dict[str, nn.Module]] = {}
        for task, module in modules.items():
            first = next((t for t in alike if self._is_alike(path, t, task)), task)
            alike.setdefault(first, {})[task] = module
        # A list of modules is never called itself.
        is_called = all(
            type(m).forward is not nn.Module.forward for m in modules.values()
        )
        if is_called:
            self._groups += [_Group(one) for one in alike.values() if len(one) > 1]
        if len(alike) > 1 or not is_called:
            for name, _ in next(iter(modules.values())).named_children():
                self._search(f'{path}.{name}', list(modules))

    def _is_alike(self, path: str, *tasks: str) -> bool:
        modules = (self._models[task].get_submodule(path) for task in tasks)
        buffers = (
            {k: v for k, v in self._buffers[task].items() if k.startswith(f'{path}.')}
            for task in tasks
        )
        return not setting_differences(*modules) and _is_equal(*buffers)

    @contextmanager
    def one_image(self) -> Iterator[None]:
        """Share outputs among the tasks that run in a ``with`` block."""
        with ExitStack() as stack:
            for group in self._groups:
                stack.callback(group.calls.clear)
                for task, module in group.modules.items():
                    run = partial(group.run, task)
                    stack.enter_context(intercepting(module, 'forward', run))
            yield


class _Group:
    """The modules of several tasks at one path, which seem to compute the same."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.modules = modules
        #: The task, the inputs and the output of each pass on the current image.
        self.calls: list[tuple[str, object, object]] = []
        self._agree: dict[tuple[str, str], bool] = {}

    def run(
        self, task: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Return another task's output for the same inputs, or call ``forward``."""
        for other, inputs, output in self.calls:
            if other != task and _is_equal(inputs, (args, kwargs)):
                if self._agree.get((task, other)):
                    return _copy(output)
                # Two toolboxes' classes of one name may differ, so try both once.
                own = forward(*args, **kwargs)
                self._agree.setdefault((task, other), _is_equal(own, output))
                return own
        inputs = _copy((args, kwargs))  # which a layer may change in place
        output = forward(*args, **kwargs)
        self.calls.append((task, inputs, _copy(output)))
        return output


def _copy(value: object) -> Any:
    return apply_to(value, lambda item: isinstance(item, Tensor), torch.clone)


def _is_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and first.equal(second)
    if isinstance(first, Mapping):
        return _is_equal([*first.items()], [*second.items()])
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    return isinstance(first, (int, float, str, type(None))) and first == second
