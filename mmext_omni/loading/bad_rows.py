"""Keeps a source's broken rows within its budget."""

from __future__ import annotations

import logging
from typing import Any

from mmengine.logging import print_log

from ..errors import SampleError, check_count
from .reader import Failure


class BadRows:
    """The distinct rows of one source that have failed on this rank."""

    def __init__(self, budget: int = 0) -> None:
        self.budget = check_count('max_bad_samples', budget, minimum=0)
        self.rows: set[Any] = set()

    def report(self, failure: Failure) -> None:
        """Log a row's first failure, or raise if it is one too many."""
        source, row, error = failure
        row = row.tolist() if hasattr(row, 'tolist') else row
        if row in self.rows:
            return
        self.rows.add(row)
        message = f'source {source!r}, index {row}: {error}'
        if len(self.rows) > self.budget:
            raise SampleError(
                f'{message}\nThat makes {len(self.rows)} bad rows, and '
                f'max_bad_samples is {self.budget}. Mend the data, or raise it.'
            )
        # mmengine drops the warnings of all ranks but the first, and not errors.
        print_log(
            f'Swapped bad row {len(self.rows)} of at most {self.budget}: {message}',
            logger='current',
            level=logging.ERROR,
        )
