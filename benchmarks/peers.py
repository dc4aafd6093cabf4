"""Other ways to feed many sources, each as a loader for the stock iteration loop."""

import itertools

from mmengine.dataset import default_collate
from torch.utils.data import BatchSampler, DataLoader, RandomSampler


class _AsLoader:
    dataset = None

    def __init__(self, iterate):
        self._iterate = iterate

    def __len__(self):
        return 10**6

    def __iter__(self):
        return self._iterate()


def _loaders(datasets, batch_size, workers):
    return [
        DataLoader(
            dataset,
            batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=True,
            collate_fn=default_collate,
        )
        for dataset in datasets
    ]


def loader_per_source(datasets, batch_size, workers):
    loaders = _loaders(datasets, batch_size, workers)
    return _AsLoader(lambda: itertools.chain.from_iterable(zip(*loaders)))


def lightning(datasets, batch_size, workers):
    from lightning.pytorch.utilities import CombinedLoader

    combined = CombinedLoader(_loaders(datasets, batch_size, workers), 'max_size_cycle')
    return _AsLoader(lambda: (batch for batches, _, _ in combined for batch in batches))


def torchdata_nodes(datasets, batch_size, workers):
    """Mixes indices and then loads them in one pool: the best that nodes can do."""
    from torchdata import nodes

    def indices(number):
        batches = BatchSampler(RandomSampler(datasets[number]), batch_size, False)
        return nodes.Mapper(nodes.SamplerWrapper(batches), lambda rows: (number, rows))

    def load(request):
        number, rows = request
        return default_collate([datasets[number][row] for row in rows])

    sources = {str(number): indices(number) for number in range(len(datasets))}
    mixed = nodes.MultiNodeWeightedSampler(sources, dict.fromkeys(sources, 1.0))
    pool = nodes.ParallelMapper(
        mixed, load, workers, method='process', multiprocessing_context='fork'
    )
    return _AsLoader(lambda: iter(nodes.Loader(pool)))
