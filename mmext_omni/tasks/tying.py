"""Shares the main task's modules with the other tasks, and compares modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from mmengine.model import BaseModel
from torch import nn

from ..toolboxes.common.models import normalisation_of
from ..utils.errors import ConfigError, error_context, log
from ..utils.patching import overriding
from .module_view import find_module, keeping_requires_grad, put_module

_MOST_LISTED = 8
#: Settings that do not change what a trained module computes.
_HARMLESS_SETTINGS = (
    'training',
    'pretrained',
    'init_cfg',
    'inplace',
    'zero_init_residual',
)


class SharedModules:
    """Puts the main task's modules into the other tasks, and checks that they fit.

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
                with error_context(f'task {name!r}'):
                    self._replace(name, path)
            if self.borrowed[name]:
                self._warn_of_inputs(name, model)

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

    def _replace(self, name: str, path: str) -> None:
        model = self._models[name]
        task_module, main_module = (
            model.get_submodule(path),
            self._main.get_submodule(path),
        )
        if task_module is main_module:
            return
        if mismatches := shape_differences(task_module, main_module):
            raise ConfigError(
                f"its {path} has other parameters than the main task's, so they cannot "
                f'be one: {listed_differences(mismatches)}. Configure both alike, and '
                f'fit the rest of the task to that, or remove {path!r} from shared.'
            )
        if differences := setting_differences(task_module, main_module):
            log(
                f"Task {name!r} runs on the main task's {path}, though it configures "
                f'its own differently: {listed_differences(differences)}.'
            )
        put_module(model, path, main_module)
        replaced = set(task_module.parameters())
        if tied := [key for key, p in model.named_parameters() if p in replaced]:
            raise ConfigError(
                f'its {tied[0]} is tied to its own {path}, and would not follow the '
                f"main task's. Share only the parts of {path} that are not tied."
            )

    def _warn_of_inputs(self, name: str, model: BaseModel) -> None:
        here = normalisation_of(model.data_preprocessor)
        there = normalisation_of(self._main.data_preprocessor)
        if differing := [key for key in here if here[key] != there[key]]:
            words = (f'{k} is {here[k]} here, and {there[k]} there' for k in differing)
            log(
                f'Task {name!r} normalises its input differently from the main task, '
                f'whose modules it shares: {"; ".join(words)}.'
            )

    def relink(self, name: str) -> None:
        """Share the main task's modules again.

        A conversion or a hook may have replaced them.
        """
        for path in self.borrowed[name]:
            put_module(self._models[name], path, self._main.get_submodule(path))

    @contextmanager
    def protected_from(self, name: str) -> Iterator[None]:
        """Keep the shared modules unchanged while a task initialises or loads."""
        modules = [self._main.get_submodule(path) for path in self.borrowed[name]]
        kept = [{k: v.clone() for k, v in m.state_dict().items()} for m in modules]
        self.relink(name)
        with ExitStack() as stack, keeping_requires_grad(modules):
            for module in modules:  # which would fetch its pretrained weights again
                stack.enter_context(overriding(module, init_weights=lambda: None))
            yield
        for module, state in zip(modules, kept):
            for key, value in module.state_dict().items():
                value.copy_(state[key])


def shape_differences(task_module: nn.Module, main_module: nn.Module) -> list[str]:
    """Describe the parameters that either module lacks, or has in another shape."""
    here, there = (
        {name: tuple(value.shape) for name, value in module.named_parameters()}
        for module in (task_module, main_module)
    )
    return [
        _describe_difference(
            name, here.get(name, 'missing'), there.get(name, 'missing')
        )
        for name in {**here, **there}
        if here.get(name) != there.get(name)
    ]


def setting_differences(task_module: nn.Module, main_module: nn.Module) -> list[str]:
    """Describe each kind of setting that differs, at the first place where it does.

    Modules are compared, and not configs, which leave defaults unsaid.
    """
    found: dict[str, str] = {}
    counterparts = dict(main_module.named_modules())
    for path, module in task_module.named_modules():
        if path in counterparts:
            here, there = _settings(module), _settings(counterparts[path])
            for key in here:
                if here[key] != there.get(key, here[key]):
                    place = f'{path}.{key}'.lstrip('.')
                    found.setdefault(
                        key, _describe_difference(place, here[key], there[key])
                    )
    return list(found.values())


def listed_differences(differences: Sequence[str]) -> str:
    """Join the first few differences for a message, and count the rest."""
    more = len(differences) - _MOST_LISTED
    listed = '; '.join(differences[:_MOST_LISTED])
    return f'{listed}; and {more} more' if more > 0 else listed


def _settings(module: nn.Module) -> dict[str, object]:
    settings: dict[str, object] = dict(type=type(module).__name__)
    for key, value in vars(module).items():
        items = tuple(value) if isinstance(value, (list, tuple)) else (value,)
        is_plain = all(isinstance(x, (int, float, str, type(None))) for x in items)
        if is_plain and not key.startswith('_') and key not in _HARMLESS_SETTINGS:
            settings[key] = items if isinstance(value, list) else value
    return settings


def _describe_difference(name: str, here: object, there: object) -> str:
    return f'{name} is {here} here, and {there} in the main task'
