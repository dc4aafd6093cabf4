"""Datasets and samplers with unusual ways."""

import torch
from torch.utils.data import IterableDataset

from tests.support.toys import MeanError, Rows, sample


class Table(IterableDataset):
    row, size = 0, 6

    def __iter__(self):
        while self.row < self.size:
            self.row += 1
            yield sample('table', self.row, noisy=True)
        self.row = 0

    def state_dict(self):
        return dict(row=self.row)

    def load_state_dict(self, state):
        self.row = state['row']


class Buckets(torch.utils.data.BatchSampler):
    """Groups odd and even rows, as an aspect-ratio batch sampler does."""

    def __iter__(self):
        buckets = [], []
        for row in self.sampler:
            bucket = buckets[row % 2]
            bucket.append(row)
            if len(bucket) == self.batch_size:
                yield bucket[:]
                bucket.clear()
        yield from filter(None, [buckets[0] + buckets[1]])


class SelfScoring(Rows):
    def evaluate(self, results, scale=1, logger=None):
        self.results, self.logger = results, logger
        return dict(total=scale * len(results))


class RowsByBatch(MeanError):
    """Keeps one result for a whole batch, so that cutting to size drops no padding."""

    def process(self, data_batch, data_samples):
        self.results.append([sample['row'] for sample in data_samples])

    def compute_metrics(self, results):
        return dict(rows=sorted(row for batch in results for row in batch))
