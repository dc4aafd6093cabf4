"""The parts of torch's DataLoader that have no public handle."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.utils import digit_version
from torch import Tensor
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from ..utils.settings import Settings
from .ancestry import is_a

_NEED_WORKERS = (
    'prefetch_factor',
    'persistent_workers',
    'timeout',
    'multiprocessing_context',
)
#: The DataLoader arguments that are about processes, and not about a dataset.
WORKER_KEYS = (
    'num_workers',
    *_NEED_WORKERS,
    'pin_memory',
    'pin_memory_device',
    'in_order',
)
_GRACE_SECONDS = 1.0


def worker_options(loader: object) -> dict[str, Any]:
    """Return the ``WORKER_KEYS`` of a built loader. Older torch has fewer of them."""
    return {key: getattr(loader, key) for key in WORKER_KEYS if hasattr(loader, key)}


def usable_options(options: Settings) -> dict[str, Any]:
    """Drop what torch refuses without workers, so that ``num_workers=0`` just works."""
    unusable = () if options.get('num_workers') else _NEED_WORKERS
    return {key: value for key, value in options.items() if key not in unusable}


def copy_loader(loader: DataLoader, **changes: object) -> DataLoader:
    """Return a plain DataLoader with the attributes of ``loader``, and ``changes``.

    A copy is needed, since torch locks some attributes of a built loader.
    """
    copied: DataLoader = DataLoader(loader.dataset)
    vars(copied).update({key: getattr(loader, key) for key in vars(copied)})
    vars(copied).update(changes, _iterator=None)
    return copied


class RestartableDataLoader(DataLoader):
    """A DataLoader that restarts its workers when ``_iterator`` is set to ``None``.

    That is how toolbox hooks ask for new workers.
    """

    def restart_workers(self) -> None:
        """Load from new worker processes, which see any change to the dataset."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: object) -> None:
        if name == '_iterator' and value is None:
            self.restart_workers()
        super().__setattr__(name, value)


def stop_iterator(iterator: object) -> None:
    """End an iterator's workers now; torch waits for it to be garbage collected."""
    # By name, since torchdata's iterator is a copy of torch's, and not a subclass.
    if (shut_down := getattr(iterator, '_shutdown_workers', None)) is None:
        if hasattr(iterator, 'close'):
            iterator.close()
        return

    def terminate() -> None:
        for worker in getattr(iterator, '_workers', ()):
            worker.terminate()

    # torch gives each busy worker 5 seconds, one after another.
    timer = threading.Timer(_GRACE_SECONDS, terminate)
    timer.start()
    try:
        shut_down()
    finally:
        timer.cancel()
        timer.join()


def stop_persistent_workers(loader: object) -> None:
    """End the workers that a loader keeps between passes, if it has any."""
    # By name, since a `DevicePrefetcher` has the attributes of what it wraps.
    if hasattr(loader, 'restart_workers'):
        loader.restart_workers()
    elif isinstance(loader, DataLoader) and loader._iterator is not None:
        stop_iterator(loader._iterator)
        loader._iterator = None


def send_to_worker(iterator: Any, worker: int, request_id: int, index: object) -> None:
    """Have a chosen ``worker`` fetch ``index``.

    A sampler cannot choose: its indices go to the workers in turn.
    """
    iterator._index_queues[worker].put((request_id, index))


def next_arrival(iterator: Any, patience: float | None) -> tuple[int, Any] | None:
    """Return the next request id from any worker, with its item or its error.

    Return ``None`` if nothing arrives within ``patience`` seconds. With no
    ``patience``, wait as the DataLoader would, up to its ``timeout``.
    """
    if patience is None:
        arrival = iterator._get_data()
    else:
        _, arrival = iterator._try_get_data(patience)
    if arrival is not None and isinstance(arrival[1], ExceptionWrapper):
        try:
            arrival[1].reraise()
        except Exception as error:
            return arrival[0], error
    return arrival


def pins_memory(iterator: Any) -> bool:
    """Return whether ``pin_memory`` is set, and torch has a device to pin for."""
    return iterator._pin_memory


def pin_as_torch_does(data: object) -> Any:
    """Pin the tensors in plain containers, and call any ``pin_memory`` method."""
    return pin_memory(data, _pin_device())


def pin_tensor(tensor: Tensor) -> Tensor:
    """Return ``tensor`` in pinned memory, if it is of a kind that torch can pin."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    repeats = any(step == 0 and n > 1 for n, step in zip(tensor.shape, tensor.stride()))
    return tensor if repeats else pin_as_torch_does(tensor)


@cache
def _pin_device() -> str | None:
    """Return the device that torch must be told to pin for, or ``None``.

    Before 2.6, torch pins for CUDA unless it is told another device.
    """
    is_old = digit_version(torch.__version__) < digit_version('2.6')
    return get_device() if is_old and get_device() not in ('cpu', 'cuda') else None


def show_dataset_to_worker(dataset: object) -> None:
    """Make ``get_worker_info().dataset`` the user's dataset, not our wrapper of it."""
    object.__setattr__(get_worker_info(), 'dataset', dataset)


def has_shuffle_buffer(dataset: object) -> bool:
    """Return whether ``dataset`` is a Hugging Face stream with a shuffle buffer."""
    steps = [getattr(dataset, '_ex_iterable', None)]
    while steps:
        step = steps.pop()
        if not step:
            break
        if is_a(step, 'datasets.BufferShuffledExamplesIterable'):
            return True
        inner = getattr(step, 'ex_iterable', None)
        steps += [inner] if inner else getattr(step, 'ex_iterables', ())
    return False
