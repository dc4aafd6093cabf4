"""BatchNorm statistics that a source keeps for itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..utils.errors import ConfigError
from .module_view import exchange_buffer, key_of, module_dict

_STATISTICS = ('running_mean', 'running_var', 'num_batches_tracked')


class SourceNorms:
    """One source's BatchNorm statistics, which can be swapped into its model.

    Args:
        model: The model of the source's task.
        within: The paths of the modules whose layers count; ``''`` for all.
    """

    def __init__(self, model: nn.Module, within: Sequence[str]) -> None:
        self._model = model
        layers = {
            path: layer
            for root in within
            for path, layer in model.get_submodule(root).named_modules(prefix=root)
            if getattr(layer, 'running_mean', None) is not None
        }
        if not layers:
            raise ConfigError(
                'it shares no BatchNorm layer with another source. Remove it.'
            )
        self._paths = list(layers)
        # As layers, so that whatever syncs or broadcasts statistics finds these too.
        self.layers = module_dict(
            {
                path: nn.BatchNorm1d(
                    len(layer.get_buffer('running_mean')), affine=False
                )
                for path, layer in layers.items()
            }
        )

    def _pairs(self) -> Iterator[tuple[nn.Module, nn.Module, str]]:
        # By path, since a SyncBN conversion replaces the layers of both.
        for path in self._paths:
            separate, common = (
                self.layers[key_of(path)],
                self._model.get_submodule(path),
            )
            yield from ((separate, common, name) for name in _STATISTICS)

    def reset(self) -> None:
        """Copy the model's statistics, which may be pretrained."""
        for separate, common, name in self._pairs():
            getattr(separate, name).copy_(getattr(common, name))

    def starting_from(
        self, state: Mapping[str, Any], keys: Mapping[int, str]
    ) -> dict[str, Any]:
        """Return a state for ``layers``, from the model's statistics in ``state``.

        Args:
            state: The state dict that is being loaded.
            keys: The key in ``state`` of each of the model's buffers, by its ``id``.
        """
        result = {}
        for path in self._paths:
            layer = self._model.get_submodule(path)
            for name in _STATISTICS:
                key = keys[id(getattr(layer, name))]
                if key in state:
                    result[f'{key_of(path)}.{name}'] = state[key]
        return result

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the model read and update these statistics, within the context."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for separate, common, name in self._pairs():
            exchange_buffer(separate, common, name)
