"""Works around DDP and ``torch.distributed``, and checks torch's version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import utils
from mmengine.registry import MODEL_WRAPPERS
from mmengine.utils import digit_version
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint as checkpointing

from ..utils.errors import ConfigError
from ..utils.patching import overriding
from ..utils.settings import Settings

NO_SYNC_FORGETS_HEADS = digit_version(torch.__version__)[:2] < (2, 4)


def reducing_every_head(model: object) -> AbstractContextManager[None]:
    """Return a context without ``no_sync``, if that would let the ranks drift apart.

    Before torch 2.4, DDP never reduces a parameter that was used only under it.
    """
    if NO_SYNC_FORGETS_HEADS and getattr(model, 'find_unused_parameters', False):
        return overriding(model, no_sync=nullcontext)
    return nullcontext()


def mark_as_used(model: object, parameters: Sequence[torch.Tensor]) -> None:
    """Make DDP reduce ``parameters`` at its next synchronisation, even if idle then.

    DDP records which parameters a backward pass reached, and has no other way in.
    """
    if parameters and getattr(model, 'find_unused_parameters', False):
        torch.autograd.backward(parameters, list(map(torch.zeros_like, parameters)))


def recomputing_in_one_graph(model: object) -> AbstractContextManager[None]:
    """Return a context in which DDP can look for unused parameters under ``with_cp``.

    The toolboxes' reentrant checkpointing hides its parameters from that search, so DDP
    would count them as unused, and fail at their gradients.
    """
    if not getattr(model, 'find_unused_parameters', False):
        return nullcontext()

    def apply(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        return checkpointing.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    return overriding(checkpointing, CheckpointFunction=SimpleNamespace(apply=apply))


def default_store() -> Any:
    """Return the process group's store, which ranks can use without waiting."""
    return dist.distributed_c10d._get_default_store()


@contextmanager
def acting_alone() -> Iterator[None]:
    """Make mmengine treat this rank as the only one, so that it may write files."""
    with overriding(utils, is_distributed=lambda: False):
        yield


def check_torch_version(least: tuple[int, int], subject: str, way_out: str) -> None:
    """Refuse a torch older than ``least``, which ``subject`` needs."""
    if digit_version(torch.__version__)[:2] < least:
        raise ConfigError(
            f'{subject} needs torch {least[0]}.{least[1]} or later, and this is '
            f'{torch.__version__}. Upgrade it, or {way_out}.'
        )


def is_data_parallel(wrapper: Settings) -> bool:
    """Return whether a ``model_wrapper_cfg`` names DDP, or a subclass of it."""
    kind = wrapper.get('type', 'MMDistributedDataParallel')
    kind = MODEL_WRAPPERS.get(kind) if isinstance(kind, str) else kind
    return isinstance(kind, type) and issubclass(kind, DistributedDataParallel)
