"""BatchNorm statistics that a task or a source keeps for itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..compat.modules import STATISTICS, has_statistics, norm_layers
from ..utils.errors import ConfigError
from .module_view import (
    exchange_buffer,
    find_module,
    following,
    key_of,
    module_dict,
    put_module,
    without_weights,
)


class OwnNorms:
    """Running statistics that start as a copy of those in ``origin``.

    Args:
        origin: The model whose statistics they start from.
        layers: The layers that hold them, by their paths in ``origin``.

    Attributes:
        layers: Those, for the model's tree. As layers, whatever syncs, broadcasts or
            converts the model's BatchNorm finds them too.
    """

    def __init__(self, origin: nn.Module, layers: Mapping[str, nn.Module]) -> None:
        self._origin = origin
        self.paths, self.layers = list(layers), module_dict(layers)

    def _pairs(self) -> Iterator[tuple[str, nn.Module, nn.Module, str]]:
        # By path, since a SyncBN conversion replaces the layers of both.
        for path in self.paths:
            own, original = self.layers[key_of(path)], find_module(self._origin, path)
            if original is not None and has_statistics(original):
                yield from ((path, own, original, name) for name in STATISTICS)

    def reset(self) -> None:
        """Copy the statistics of ``origin``, which may be pretrained."""
        for _, own, original, name in self._pairs():
            own.get_buffer(name).copy_(original.get_buffer(name))

    def starting_from(
        self, state: Mapping[str, Any], keys: Mapping[int, str]
    ) -> dict[str, Any]:
        """Return a state for ``layers``, from ``origin``'s statistics in ``state``.

        Args:
            state: The state dict that is being loaded.
            keys: The key in ``state`` of each of the model's buffers, by its ``id``.
        """
        return {
            f'{key_of(path)}.{name}': state[key]
            for path, _, original, name in self._pairs()
            if (key := keys[id(original.get_buffer(name))]) in state
        }


class TaskNorms(OwnNorms):
    """The statistics of a task's layers whose weights are the main task's.

    Args:
        model: The task's model.
        tied: The paths of its modules with tied weights.
        main: The main task's model.
    """

    def __init__(self, model: nn.Module, tied: Sequence[str], main: nn.Module) -> None:
        self._model = model
        layers = _layers_within(model, tied)
        super().__init__(main, {k: without_weights(v) for k, v in layers.items()})

    def taken_from(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return a state for ``layers``, from a ``state`` of the task's plain model."""
        return {
            f'{key_of(path)}.{name}': state[f'{path}.{name}']
            for path in self.paths
            for name in STATISTICS
            if f'{path}.{name}' in state
        }

    def follow_conversion(self) -> None:
        """Turn the task's layers into SyncBN or back, if ``layers`` have been."""
        for path in self.paths:
            layer = self._model.get_submodule(path)
            converted = following(layer, self.layers[key_of(path)])
            if converted is not layer:
                put_module(self._model, path, converted)


class SourceNorms(OwnNorms):
    """One source's statistics, which can be swapped into its model.

    Args:
        model: The model of the source's task.
        within: The paths of the modules whose layers count; ``''`` for all.
    """

    def __init__(self, model: nn.Module, within: Sequence[str]) -> None:
        layers = {
            path: nn.BatchNorm1d(len(layer.running_mean), affine=False)
            for path, layer in _layers_within(model, within).items()
        }
        if not layers:
            raise ConfigError(
                'it shares no BatchNorm layer with another source. Remove it.'
            )
        super().__init__(model, layers)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the model read and update these statistics, within the context."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for _, own, original, name in self._pairs():
            exchange_buffer(own, original, name)


def _layers_within(model: nn.Module, roots: Sequence[str]) -> dict[str, Any]:
    return {
        f'{root}.{path}'.strip('.'): layer
        for root in roots
        for path, layer in norm_layers(model.get_submodule(root)).items()
    }
