"""``OmniFSDP``: a model wrapper that shards, once the Runner has loaded the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import get_world_size
from mmengine.optim import OptimWrapper
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import Runner
from torch import Tensor, nn

from ..extension import MultiTaskModel, ShardedModel
from ..utils.errors import USE_OMNI_LOOP, ConfigError, check_choice, error_context
from .checkpoints import ShardWriter
from .sharding_hook import ShardingHook
from .shares import take_whole_states
from .step_checks import WriteWatch
from .torch_internals import check_torch_can_shard, gather_for, suspended
from .units import check_no_aliases, check_ties, find_units, norms_with_statistics


@MODEL_WRAPPERS.register_module()
class OmniFSDP(ShardedModel, nn.Module):
    """Divides parameters, gradients and the optimizer's state among the ranks.

    The model stays whole until an Omni train loop starts, so that it is initialised
    and loaded as any other.

    Args:
        module: The model. The Runner passes it.
        shard: Class names. Each such module is gathered on its own, just in time, and
            all other parameters together.
        reshard_after_forward: Free a module's parameters until its backward pass.
        param_dtype: ``'bfloat16'`` to gather and compute in that. Gradients are
            reduced, and weights kept, in the model's own precision.
    """

    def __init__(
        self,
        module: nn.Module,
        shard: Sequence[str],
        reshard_after_forward: bool = True,
        param_dtype: str | None = None,
    ) -> None:
        super().__init__()
        self.module: Any = module
        self._reshards = reshard_after_forward
        self._is_mixed = bool(param_dtype)
        self._units: list[nn.Module] = []
        self._is_whole = False
        #: The parameters that have a dimension only while they are sharded.
        self.scalars: set[Tensor] = set()
        #: Whether every rank is adding its share to a checkpoint just now.
        self.is_being_saved = False
        check_torch_can_shard('remove model_wrapper_cfg')
        with error_context('OmniFSDP'):
            check_choice('param_dtype', param_dtype, (None, 'bfloat16'))
            blocks = find_units(module, [shard] if isinstance(shard, str) else shard)
            self._exact = norms_with_statistics(module) if self._is_mixed else []
            self._inner = list(dict.fromkeys([*self._exact, *blocks]))
            check_ties(module, set(self._inner))

    @property
    def is_sharded(self) -> bool:
        """Whether a train loop has started, and so has divided the model."""
        return bool(self._units)

    def loop_extension(self, runner: Runner) -> ShardingHook:
        return ShardingHook.of(runner)

    def checkpoint_writer(self, runner: Runner, copies: bool) -> ShardWriter:
        return ShardWriter(runner, copies)

    def shard(self) -> dict[Tensor, Tensor]:
        """Shard the model, and map each whole parameter to its shard. A collective."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        with error_context('OmniFSDP'):
            check_no_aliases(self.module)
        whole = dict(self.module.named_parameters())
        scalars = [name for name, tensor in whole.items() if tensor.ndim == 0]
        for name in scalars:  # which FSDP refuses
            whole[name].data = whole[name].data.reshape(1)
        self.mesh = mesh = init_device_mesh(get_device(), (get_world_size(),))
        exact = mixed = MixedPrecisionPolicy()
        if self._is_mixed:  # inputs are left to autocast, which spares the targets
            mixed = MixedPrecisionPolicy(
                torch.bfloat16, torch.float32, cast_forward_inputs=False
            )
        self._units = [*self._inner, self]
        for unit in self._units:
            reshards = self._reshards and unit is not self  # whose backward comes first
            policy = exact if unit in self._exact else mixed
            fully_shard(
                unit, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy
            )
        is_multi_task = isinstance(self.module, MultiTaskModel)
        stand_ins = self.module.stand_ins() if is_multi_task else {}
        pairs = [(unit, one) for unit in self._inner for one in stand_ins.get(unit, ())]
        for unit, stand_in in pairs:
            gather_for(stand_in, unit)
        self._writes = WriteWatch([*self._units, *(one for _, one in pairs)])
        take_whole_states(self.module)
        sharded = dict(self.module.named_parameters())
        self.scalars = {sharded[name] for name in scalars}
        return {parameter: sharded[name] for name, parameter in whole.items()}

    @contextmanager
    def gathered(self) -> Iterator[None]:
        was_whole, self._is_whole = self._is_whole, True
        try:
            with nullcontext() if was_whole else suspended(self._units):
                yield
        finally:
            self._is_whole = was_whole

    def autocast(self) -> AbstractContextManager[object]:
        if self._is_mixed and self.is_sharded:
            return torch.autocast(get_device(), torch.bfloat16)
        return nullcontext()

    @contextmanager
    def as_plain_model(self) -> Iterator[None]:
        """Make ``module`` a plain model in a ``with`` block. A collective."""
        with self.gathered(), self.autocast():
            yield

    def forward(self, *args: object, **kwargs: object) -> Any:
        with self.autocast():
            return self.module(*args, **kwargs)

    def train_step(self, data: Any, optim_wrapper: OptimWrapper) -> Any:
        """Train on one batch, as mmengine's DDP wrapper does."""
        if not self.is_sharded:
            raise ConfigError(f'OmniFSDP needs an Omni train loop. {USE_OMNI_LOOP}.')
        with optim_wrapper.optim_context(self), self._writes.watching():
            data = self.module.data_preprocessor(data, training=True)
            is_named = isinstance(data, Mapping)
            losses = self(**data, mode='loss') if is_named else self(*data, mode='loss')
        loss, log_vars = self.module.parse_losses(losses)
        optim_wrapper.update_params(loss)
        return log_vars

    def val_step(self, data: object) -> Any:
        """Call the model's ``val_step``, with its parameters gathered."""
        with self.as_plain_model():
            return self.module.val_step(data)

    def test_step(self, data: object) -> Any:
        """Call the model's ``test_step``, with its parameters gathered."""
        with self.as_plain_model():
            return self.module.test_step(data)
