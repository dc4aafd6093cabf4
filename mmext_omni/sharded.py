"""What the layers below ``OmniFSDP`` know of it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn


class Sharded(nn.Module):
    """A wrapper under which each rank holds a share of the model."""

    #: The parameters that have a dimension only while they are sharded.
    scalars: set[Tensor]
    #: Whether every rank is adding its share to a checkpoint just now.
    is_being_saved = False

    def whole(self) -> AbstractContextManager[None]:
        """Inside, each rank has all of it, and can run it alone. A collective."""
        raise NotImplementedError

    def precision(self) -> AbstractContextManager[object]:
        """Inside, inputs are cast to fit the parameters."""
        raise NotImplementedError


def whole(model: nn.Module) -> AbstractContextManager[None]:
    """``Sharded.whole``, of any model."""
    return model.whole() if isinstance(model, Sharded) else nullcontext()
