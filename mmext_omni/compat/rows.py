"""Opens the rows and the metainfo of a ``BaseDataset`` for editing."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.dataset import BaseDataset


def is_loaded(dataset: object) -> bool:
    """Return whether a dataset has read its annotations."""
    return not isinstance(dataset, BaseDataset) or dataset._fully_initialized


def stored_metainfo(dataset: BaseDataset) -> dict[str, Any]:
    """Return the dict that ``dataset.metainfo`` gives copies of."""
    return dataset._metainfo


def replace_metainfo(dataset: BaseDataset, metainfo: dict[str, Any]) -> None:
    """Set the read-only ``dataset.metainfo``."""
    dataset._metainfo = metainfo


def stored_row(dataset: BaseDataset, row: int = 0) -> dict[str, Any]:
    """Return a row as it is stored, or ``{}`` if the dataset stores no such dict."""
    found: object = None
    if dataset.serialize_data and hasattr(dataset, 'data_bytes'):
        ends = dataset.data_address
        if row < len(ends):
            start = ends[row - 1] if row else 0
            found = pickle.loads(dataset.data_bytes[start : ends[row]].data)
    else:
        rows = getattr(dataset, 'data_list', ())
        if row < len(rows):
            found = rows[row]
    return found if isinstance(found, dict) else {}


@contextmanager
def editing_rows(dataset: BaseDataset) -> Iterator[None]:
    """Keep the rows in ``dataset.data_list`` for the context, then serialize them.

    A dataset that is not loaded yet is loaded here, so its rows are serialized once.
    """
    serializes, dataset.serialize_data = dataset.serialize_data, False
    if not is_loaded(dataset):
        dataset.full_init()
    elif serializes:
        data, ends = dataset.data_bytes.data, dataset.data_address.tolist()
        spans = zip([0, *ends], ends)
        dataset.data_list = [pickle.loads(data[start:end]) for start, end in spans]
    yield
    if serializes and dataset.data_list:  # mmengine cannot serialize no rows
        dataset.data_bytes, dataset.data_address = dataset._serialize_data()
        dataset.serialize_data = True
