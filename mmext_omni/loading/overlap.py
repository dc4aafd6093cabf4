"""Says when all ranks read the same rows of a stream, as many do unless split."""

from __future__ import annotations

import pickle
from contextlib import suppress

from mmengine.dist import all_gather_object

from ..errors import log
from .digests import field_digests

_BATCHES = 4


class OverlapCheck:
    """Compares the first batches that the ranks train on, so it takes no row away.

    Each rank augments in its own way, so one field is enough: an id, a path or a label
    that changes from batch to batch, and is the same on all ranks.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._digests: list[dict[str, bytes]] = []

    def look_at(self, batch: object) -> None:
        """Every rank calls this at the same steps. Once, it is a collective."""
        if len(self._digests) == _BATCHES:
            return
        self._digests.append({})
        with suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            self._digests[-1] = field_digests(batch)  # a batch may hold anything
        if len(self._digests) == _BATCHES and (same := self._same_fields()):
            log(
                f'All ranks seem to read the same rows of source {self._source!r}: '
                f'their first {_BATCHES} batches have the same {same[0] or "values"}. '
                'Give each its own slice, with mmext_omni.worker_shard(), or with '
                'split_dataset_by_node in datasets, or nodesplitter in WebDataset.'
            )

    def _same_fields(self) -> list[str]:
        own = {key: [one.get(key) for one in self._digests] for key in self._digests[0]}
        ranks = all_gather_object(own)
        return [
            key
            for key, values in own.items()
            if len(set(values)) > 2 and all(one.get(key) == values for one in ranks)
        ]
