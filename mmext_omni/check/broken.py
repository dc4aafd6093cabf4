"""Reads every sample of a source or a set, and lists those that are broken."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..sources.source import IndexedSource
from ..toolboxes.common.datasets import file_of_row, leaves, unsliced
from ..utils.errors import describe_error_briefly
from ..utils.tensors import map_tensors
from .datasets import Part
from .page import Page, Table

_ROWS_AT_ONCE = 32
_MOST_WORKERS = 16
NOT_FINITE = 'it holds a NaN or an infinity'


class _Faults(Dataset):
    """A dataset that gives what is wrong with each row of another, or ``None``."""

    def __init__(self, dataset: Any, renumber: Callable[[object], Any] | None) -> None:
        self._dataset, self._renumber = dataset, renumber

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> str | None:
        try:
            sample = self._dataset[row]
            if self._renumber is not None:
                self._renumber(sample)
        except Exception as error:
            return describe_error_briefly(error)
        return None if is_finite(sample) else NOT_FINITE


def is_finite(data: object) -> bool:
    """Return whether the tensors of a sample or a batch hold no NaN or infinity."""
    flags = []

    def note(tensor: Tensor) -> Tensor:
        flags.append(not tensor.is_floating_point() or bool(tensor.isfinite().all()))
        return tensor

    map_tensors(data, note)
    return all(flags)


def broken_rows(part: Part, advance: Callable[[int], None]) -> Iterator[list[str]]:
    """Yield the row, the file and the fault of each broken sample."""
    renumber = part.eval_set.built.for_model if part.eval_set else part.source.labels
    whole = unsliced(part.source.dataset)
    # A wrapper that only repeats rows would list each fault many times.
    for dataset in [whole] if hasattr(whole, 'pipeline') or renumber else leaves(whole):
        workers = min((os.cpu_count() or 1), _MOST_WORKERS, len(dataset) // 1000)
        loader = DataLoader(
            _Faults(dataset, renumber),
            _ROWS_AT_ONCE,
            num_workers=workers,
            collate_fn=list,
        )
        for number, faults in enumerate(loader):
            for row, fault in enumerate(faults, number * _ROWS_AT_ONCE):
                if fault is not None:
                    yield [str(row), file_of_row(dataset, row) or '', fault]
            advance(len(faults))


def add_broken(
    page: Page, parts: Sequence[Part], advance: Callable[[int], None]
) -> None:
    """Read every sample, and add those that are broken."""
    section = page.section('Broken samples')
    for part in parts:
        if not isinstance(part.source, IndexedSource):
            page.notes.append(
                f'--full does not read {part.title}, a stream that may never end.'
            )
        elif rows := list(broken_rows(part, advance)):
            title = f'{part.title} has {len(rows):,} broken sample(s)'
            section.tables.append(
                Table(title, ['row', 'file', 'fault'], rows, is_text=True)
            )
            failing = sum(fault != NOT_FINITE for *_, fault in rows)
            stops = failing > part.source.max_bad_samples and part.kind != 'test set'
            row, file, fault = rows[0]
            findings = page.problems if stops else page.warnings
            # This says more than the error of one row, from when samples were drawn.
            swapped = f'{part.title} swaps its broken row'
            page.warnings[:] = [t for t in page.warnings if not t.startswith(swapped)]
            findings[:] = [
                t for t in findings if not t.startswith(f'{part.title}: index')
            ]
            findings.append(
                f'{title}, and max_bad_samples is {part.source.max_bad_samples}. The '
                f'first is row {row} {file}: {fault}'
            )
    if not section.tables:
        section.notes.append('Every sample that was read is sound.')
