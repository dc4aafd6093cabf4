"""Keeps a source's broken rows within its budget."""

from __future__ import annotations

import logging

from ..errors import SampleError, log
from ..settings import plain
from .reader import Failure


class BadRows:
    """The distinct rows of one source that have failed on this rank."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.rows: set[object] = set()

    def report(self, failure: Failure) -> None:
        """Log a row's first failure, or raise if it is one too many."""
        source, row, error = failure
        if (row := plain(row)) in self.rows:
            return
        self.rows.add(row)
        message = f'source {source!r}, index {row}: {error}'
        if len(self.rows) > self.budget:
            raise SampleError(
                f'{message}\nThat makes {len(self.rows)} bad rows, and '
                f'max_bad_samples is {self.budget}. Mend the data, or raise it.'
            )
        count = f'{len(self.rows)} of at most {self.budget}'
        log(f'Swapped bad row {count}: {message}', logging.ERROR)  # from any rank
