"""Lets the main task's modules serve the other tasks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from mmengine.model import BaseModel

from ..compat.modules import find_module, keeping_requires_grad, put_module
from ..compat.patching import overriding
from ..errors import ConfigError, blame, log
from ..toolboxes.common.models import normalisation_of
from .differences import listed, setting_differences, shape_differences


class Sharing:
    """Building one replaces the other tasks' modules, and checks that they fit.

    Args:
        models: By task, the main one first.
        paths: ``OmniModel``'s ``shared``.
    """

    def __init__(self, models: Mapping[str, BaseModel], paths: Sequence[str]) -> None:
        self._models = models
        (main_name, self._main), *others = models.items()
        outermost = [
            path
            for path in dict.fromkeys(paths)
            if not any(path.startswith(f'{other}.') for other in paths)
        ]
        #: By task, the paths at which it has the main task's modules.
        self.borrowed: dict[str, list[str]] = {
            name: [path for path in outermost if find_module(model, path) is not None]
            for name, model in others
        } | {main_name: []}
        for path in paths:
            self._check_path(path)
        for name, model in others:
            for path in self.borrowed[name]:
                with blame(f'task {name!r}'):
                    self._replace(name, path)
            if self.borrowed[name]:
                self._warn_of_inputs(name, model)

    def _check_path(self, path: str) -> None:
        main, *others = self._models
        has = [n for n, m in self._models.items() if find_module(m, path) is not None]
        if main in has and len(has) > 1:
            return
        lacking = others if main in has else [main]
        parts = '; '.join(
            f'task {name!r} has ' + ', '.join(dict(self._models[name].named_children()))
            for name in lacking
        )
        who = 'no other task has a' if main in has else 'the main task has no'
        raise ConfigError(
            f'shared names {path!r}, but {who} module there. Remove it, or name a path '
            f'that the main task and another both have. {parts}'.strip()
        )

    def _replace(self, name: str, path: str) -> None:
        model = self._models[name]
        own, mains = model.get_submodule(path), self._main.get_submodule(path)
        if own is mains:
            return
        if misfits := shape_differences(own, mains):
            raise ConfigError(
                f"its {path} has other parameters than the main task's, so they cannot "
                f'be one: {listed(misfits)}. Configure both alike, and fit the rest of '
                f'the task to that, or remove {path!r} from shared.'
            )
        if differences := setting_differences(own, mains):
            log(
                f"Task {name!r} runs on the main task's {path}, though it configures "
                f'its own differently: {listed(differences)}.'
            )
        put_module(model, path, mains)
        given_up = set(own.parameters())
        if tied := [key for key, one in model.named_parameters() if one in given_up]:
            raise ConfigError(
                f'its {tied[0]} is tied to its own {path}, and would not follow the '
                f"main task's. Share only the parts of {path} that are not tied."
            )

    def _warn_of_inputs(self, name: str, model: BaseModel) -> None:
        here, there = (
            normalisation_of(one.data_preprocessor) for one in (model, self._main)
        )
        if differing := [key for key in here if here[key] != there[key]]:
            words = (f'{k} is {here[k]} here, and {there[k]} there' for k in differing)
            log(
                f'Task {name!r} normalises its input differently from the main task, '
                f'whose modules it shares: {"; ".join(words)}.'
            )

    def relink(self, name: str) -> None:
        """Follow the main task, if a conversion or a hook has replaced its module."""
        for path in self.borrowed[name]:
            put_module(self._models[name], path, self._main.get_submodule(path))

    @contextmanager
    def protected_from(self, name: str) -> Iterator[None]:
        """Inside, a task may initialise or load its model. What it borrows stays."""
        modules = [self._main.get_submodule(path) for path in self.borrowed[name]]
        kept = [{k: v.clone() for k, v in m.state_dict().items()} for m in modules]
        self.relink(name)
        with ExitStack() as stack, keeping_requires_grad(modules):
            for module in modules:  # which would fetch its pretrained weights again
                stack.enter_context(overriding(module, 'init_weights', lambda: None))
            yield
        for module, state in zip(modules, kept):
            for key, value in module.state_dict().items():
                value.copy_(state[key])
