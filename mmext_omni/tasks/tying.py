"""Ties the weights of the other tasks' modules to those of the main task's.

Each task keeps the module that its own config builds, with its strides, its outputs and
BatchNorm's mode and statistics. Only the weights are the main task's.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from mmengine.model import BaseModel
from torch import nn

from ..toolboxes.common.models import normalisation_of
from ..utils.errors import ConfigError, error_context, log
from ..utils.patching import overriding
from ..utils.settings import Settings
from .cures import like_main_line, line_that_fits
from .differences import listed_differences, setting_differences, shape_differences
from .module_view import (
    find_module,
    keeping_requires_grad,
    layer_pairs,
    put_module,
    tie_weights,
)
from .own_norms import TaskNorms


class Ties:
    """The modules of each task whose weights are tied to the main task's.

    Args:
        models: By task, the main one first.
        entries: The entry of ``tasks`` that each model was built from.
        paths: ``OmniModel``'s ``shared``.
        like_main: The tasks that take the main task's settings there too.

    Attributes:
        paths: By task, the paths of those modules.
        differences: By task, how its config builds them otherwise than main's does.
        norms: The statistics of each task that has BatchNorm in them.
    """

    def __init__(
        self,
        models: Mapping[str, BaseModel],
        entries: Settings,
        paths: Sequence[str],
        like_main: Collection[str],
    ) -> None:
        self._models, self.like_main = models, like_main
        (main_name, self._main), *others = models.items()
        outermost = [
            path
            for path in dict.fromkeys(paths)
            if not any(path.startswith(f'{other}.') for other in paths)
        ]
        self.paths: dict[str, list[str]] = {
            name: [path for path in outermost if find_module(model, path) is not None]
            for name, model in others
        } | {main_name: []}
        for path in paths:
            self._check_path(path)
        self.differences: dict[str, list[str]] = {name: [] for name in models}
        self.norms: dict[str, TaskNorms] = {}
        for name, model in others:
            for path in self.paths[name]:
                with error_context(f'task {name!r}'):
                    self._prepare(name, path, entries)
            if (norms := TaskNorms(model, self.paths[name], self._main)).paths:
                self.norms[name] = norms
            if self.paths[name]:
                self._warn_of_inputs(name, model)
        self.renew(*models)

    def _check_path(self, path: str) -> None:
        main, *others = self._models
        owners = [
            n for n, m in self._models.items() if find_module(m, path) is not None
        ]
        if main in owners and len(owners) > 1:
            return
        lacking = others if main in owners else [main]
        parts = '; '.join(
            f'task {name!r} has ' + ', '.join(dict(self._models[name].named_children()))
            for name in lacking
        )
        who = 'no other task has a' if main in owners else 'the main task has no'
        raise ConfigError(
            f'shared names {path!r}, but {who} module there. Remove it, or name a path '
            f'that the main task and another both have. {parts}'.strip()
        )

    def _prepare(self, name: str, path: str, entries: Settings) -> None:
        model = self._models[name]
        module, main_module = (one.get_submodule(path) for one in (model, self._main))
        own = set(module.parameters())
        for key, parameter in model.named_parameters(remove_duplicate=False):
            if parameter in own and not key.startswith(f'{path}.'):
                raise ConfigError(
                    f'its {key} is tied to its own {path}, and would not follow the '
                    f"main task's. Share only the parts of {path} that are not tied."
                )
        self.differences[name] += setting_differences(module, main_module)
        if name in self.like_main or module is main_module:
            put_module(model, path, copy.deepcopy(main_module))
        elif mismatches := shape_differences(module, main_module):
            line = line_that_fits(name, path, entries, self._models)
            outcome = "and see that the task's heads still fit"
            if line is None:
                line = like_main_line([*self.like_main, name])
                outcome = (
                    "if the task's heads fit the main task's module with all of its "
                    f'settings ({listed_differences(self.differences[name])})'
                )
            raise ConfigError(
                f"its {path} has other weights than the main task's, so they cannot be "
                f'tied: {listed_differences(mismatches)}. Remove {path!r} from shared, '
                'or add this line at the end of the config that has the OmniModel, '
                f'{outcome}:\n{line}'
            )

    def _warn_of_inputs(self, name: str, model: BaseModel) -> None:
        here = normalisation_of(model.data_preprocessor)
        there = normalisation_of(self._main.data_preprocessor)
        if differing := [key for key in here if here[key] != there[key]]:
            words = (f'{k} is {here[k]} here, and {there[k]} there' for k in differing)
            log(
                f'Task {name!r} normalises its input differently from the main task, '
                f'whose weights it shares: {"; ".join(words)}.'
            )

    def renew(self, *names: str) -> None:
        """Tie these tasks' weights, whose layers a hook may have replaced."""
        for name in names:
            if name in self.norms:
                self.norms[name].follow_conversion()
            for layer, main_layer in self.layers(name):
                tie_weights(layer, main_layer)
                if name in self.like_main:
                    layer.training = main_layer.training

    def modules(self, name: str) -> list[nn.Module]:
        """Return the modules of a task that have tied weights."""
        return list(map(self._models[name].get_submodule, self.paths[name]))

    def weights(self, name: str) -> Iterator[str]:
        """Yield the keys of a task's tied parameters."""
        for path, module in zip(self.paths[name], self.modules(name)):
            yield from (key for key, _ in module.named_parameters(path))

    def layers(self, name: str) -> Iterator[tuple[nn.Module, nn.Module]]:
        """Yield each layer of those modules, with the main task's at the same path."""
        for path, module in zip(self.paths[name], self.modules(name)):
            yield from layer_pairs(module, self._main.get_submodule(path))

    @contextmanager
    def protected_from(self, name: str) -> Iterator[None]:
        """Keep the tied weights unchanged while a task initialises or loads."""
        self.renew(name)
        modules = self.modules(name)
        kept = [{k: v.clone() for k, v in m.state_dict().items()} for m in modules]
        with ExitStack() as stack, keeping_requires_grad(modules):
            for module in modules:  # which would fetch pretrained weights of its own
                stack.enter_context(overriding(module, init_weights=lambda: None))
            yield
        for module, state in zip(modules, kept):
            for key, value in module.state_dict().items():
                value.copy_(state[key])
