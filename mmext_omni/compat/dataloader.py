"""The parts of torch's DataLoader that have no public handle."""

from __future__ import annotations

import threading
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

_GRACE_SECONDS = 1.0


class RestartableDataLoader(DataLoader):
    """Toolbox hooks ask for new workers by assigning ``loader._iterator = None``."""

    def restart_workers(self) -> None:
        """Load from new worker processes, which see any change to the dataset."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name == '_iterator' and value is None:
            self.restart_workers()
        super().__setattr__(name, value)


def stop_iterator(iterator: Any) -> None:
    """End an iterator's workers now; torch waits for it to be garbage collected."""
    if not hasattr(iterator, '_shutdown_workers'):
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
        iterator._shutdown_workers()
    finally:
        timer.cancel()
        timer.join()


def stop_persistent_workers(loader: Any) -> None:
    """End the workers that a DataLoader keeps between passes, if it has any."""
    if hasattr(loader, 'restart_workers'):
        loader.restart_workers()
    elif isinstance(loader, DataLoader) and loader._iterator is not None:
        stop_iterator(loader._iterator)
        loader._iterator = None


def show_dataset_to_worker(dataset: Any) -> None:
    """Make ``get_worker_info().dataset`` the user's dataset, not our wrapper of it."""
    object.__setattr__(get_worker_info(), 'dataset', dataset)
