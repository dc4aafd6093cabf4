"""A second device, `far`, that computes on the CPU and keeps CUDA's rules on mixing.

`plug_in` changes torch and mmengine for good, so call it in a process of its own.
"""

from functools import partial

import mmengine.device.utils
import pytest
import torch
from mmengine.utils import apply_to
from torch.utils import _python_dispatch, _pytree, backend_registration

needs_stand_in = pytest.mark.skipif(
    not hasattr(backend_registration, '_setup_privateuseone_for_python_backend'),
    reason="needs torch's backend for Python",
)
aten = torch.ops.aten
#: These take indices from the CPU for a tensor on a device.
_INDEXING = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
_kept_alive = []


class FarTensor(torch.Tensor):
    """Says that it is on `far`, and has its values in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        self = cls._make_wrapper_subclass(
            cls, *layout, dtype=host.dtype, device='far:0'
        )
        self.host = host
        return self

    def __repr__(self):
        return f'far {self.host}'

    def __deepcopy__(self, memo):
        twin = FarTensor(self.host.clone()).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self), host=twin.host)
        memo[id(self)] = twin
        return twin

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    @property
    def data(self):
        return FarTensor(self.host.data)

    @data.setter
    def data(self, other):
        self.host = other.host

    def tolist(self):
        return self.host.tolist()

    def numpy(self, **_):
        raise TypeError("can't convert a tensor on far:0 to numpy")

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = list(filter(torch.is_tensor, _pytree.tree_leaves((args, kwargs))))
        _check_devices(op, tensors)
        leaves = str(kwargs.get('device')) == 'cpu'
        if 'device' in kwargs:
            kwargs['device'] = torch.device('cpu')
        host_args, host_kwargs = _pytree.tree_map(_on_host, (args, kwargs))
        result = op(*host_args, **host_kwargs)
        if torch.Tag.inplace_view in op.tags:
            return _python_dispatch.return_and_correct_aliasing(
                op, args, kwargs, FarTensor(result)
            )
        changed = {id(_on_host(t)): t for t in tensors if op._schema.is_mutable}

        def back(value):
            if id(value) in changed:
                return changed[id(value)]
            return FarTensor(value) if torch.is_tensor(value) and not leaves else value

        return _pytree.tree_map(back, result)


def _on_host(value):
    return value.host if isinstance(value, FarTensor) else value


def _check_devices(op, tensors):
    is_far = [isinstance(tensor, FarTensor) for tensor in tensors]
    is_allowed = op is aten.copy_.default or (op in _INDEXING and is_far[0])
    if not is_allowed and any(t.ndim and not far for t, far in zip(tensors, is_far)):
        raise RuntimeError(f'Expected all tensors to be on the same device, in {op}')


def _allocate(op, *args, **kwargs):
    return FarTensor(op(*args, **dict(kwargs, device='cpu', pin_memory=False)))


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def _load(load, file, map_location=None, **options):
    if str(map_location) != 'far':
        return load(file, map_location, **options)
    return apply_to(
        load(file, 'cpu', **options), torch.is_tensor, lambda t: t.to('far')
    )


def _tensor(tensor, data, *args, device=None, requires_grad=False, **options):
    made = tensor(data, *args, **options).to(device or 'cpu')
    return made.requires_grad_() if requires_grad else made


def plug_in():
    """Make `far` the device that mmengine trains on."""

    class Backend(backend_registration._DummyBackendModule):
        def manual_seed(self, seed):
            """It draws from the CPU's generator."""

        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

    backend_registration._setup_privateuseone_for_python_backend('far', Backend())
    _kept_alive.append(library := torch.library.Library('aten', 'IMPL'))
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        library.impl(op, partial(_allocate, op), 'PrivateUse1')
    library.impl('_copy_from', _copy, 'PrivateUse1')
    # Both build a tensor in C++, where a subclass cannot be made.
    torch.load, torch.tensor = (
        partial(_load, torch.load),
        partial(_tensor, torch.tensor),
    )
    mmengine.device.utils.DEVICE = 'far'
