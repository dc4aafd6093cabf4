"""Which worker loads a batch, and how far ahead."""

import gc
import multiprocessing
import os
import time
from collections import Counter

import pytest
import torch
from torch.utils.data import get_worker_info

from mmext_omni.loading.pool import FetchJob
from tests.support.processes import wait_until
from tests.support.toys import Do, Rows, at_iter, by_iter, loader, net, seen, train

EVEN = dict(type='WeightedMix', order='even')


class Watched(Rows):
    """Counts its loads over all processes, and may be slow."""

    def __init__(self, origin='main', seconds=0.0, ballast=0):
        super().__init__(1000, origin)
        self.seconds, self.ballast = seconds, ballast
        self.count = multiprocessing.Value('i', 0)

    def __deepcopy__(self, memo):
        return self

    def __getitem__(self, row):
        time.sleep(self.seconds)
        with self.count.get_lock():
            self.count.value += 1
        return dict(super().__getitem__(row), ballast=torch.zeros(self.ballast))


def run(datasets, iterations, hooks=(), mix=EVEN, **options):
    main, *others = datasets
    sources = {one.origin: dict(dataset=one) for one in others}
    return train(
        by_iter(iterations, sources=sources, mix=mix),
        dict(loader(batch_size=1, **options), dataset=main),
        hooks,
    )


@pytest.mark.parametrize('workers', [2, 4])
def test_each_source_is_spread_evenly_over_the_workers(workers):
    datasets = [Watched(), *(Watched(f's{n}') for n in range(workers - 1))]
    runner = run(datasets, 3 * workers**2, num_workers=workers)
    counts = Counter(zip((step.source for step in seen(runner)), net(runner).pids))
    assert list(counts.values()) == [3] * workers**2


@pytest.mark.parametrize('factor', [1, 3])
def test_one_source_is_read_ahead_as_far_as_by_a_stock_loader(factor):
    dataset, counts = Watched(seconds=0.002), []

    def settle(runner):
        wait_until(lambda: dataset.count.value >= 11 + 2 * factor)
        time.sleep(0.1)
        counts.append(dataset.count.value)

    run([dataset], 60, [at_iter(10, settle)], num_workers=2, prefetch_factor=factor)
    assert counts == [11 + 2 * factor]


class Stalling(Watched):
    """If it is slow, one load is so slow that even a starved trainer has to wait."""

    def __getitem__(self, row):
        time.sleep(30 * self.seconds * (self.loads == 8))
        return super().__getitem__(row)


def furthest_ahead(factor, ballasts=(0, 0), mix=EVEN):
    """Of a run in which one worker is always idle, since its batches cost nothing."""
    held = Stalling(ballast=ballasts[0]), Watched('web', ballast=ballasts[1])
    leads = []

    def slow_first_worker(worker):
        get_worker_info().dataset.seconds = 0.02 * (worker == 0)

    def note(runner):
        leads.append(sum(one.count.value for one in held) - len(seen(runner)))

    init = dict(worker_init_fn=dict(type=slow_first_worker))
    hooks = [Do(after_train_iter=note)]
    run(held, 80, hooks, mix, num_workers=2, prefetch_factor=factor, **init)
    return max(leads[40:])


@pytest.mark.parametrize('factor', [1, 2])
def test_several_sources_are_read_further_ahead_up_to_a_bound(factor):
    assert 2 * factor < furthest_ahead(factor) <= 8 * 2 * factor


def test_reading_further_stops_at_the_spare_shared_memory(monkeypatch):
    monkeypatch.setattr('mmext_omni.loading.shared_memory.spare_bytes', lambda: 4000)
    assert furthest_ahead(1, ballasts=(1000, 1000)) <= 2


def test_large_batches_do_not_keep_small_ones_from_being_read_ahead(monkeypatch):
    monkeypatch.setattr('mmext_omni.loading.shared_memory.spare_bytes', lambda: 20_000)
    ratio = dict(type='RatioMix', ratio=[7, 1])
    assert furthest_ahead(2, (0, 1000), ratio) > 20_000 / 4000 + 3


def test_batches_of_sources_that_lose_their_weight_are_not_hoarded():
    def move_on(runner):
        runner.train_loop.set_weights([int(n == runner.iter // 3) for n in range(30)])
        held.append(sum(type(one) is FetchJob for one in gc.get_objects()))

    held, datasets = [], [Watched(), *(Watched(f's{n}') for n in range(29))]
    hook = Do(after_train_iter=lambda runner: runner.iter % 3 == 0 and move_on(runner))
    run(datasets, 90, [hook], dict(type='WeightedMix'), num_workers=2)
    assert max(held) - held[0] <= 2 * 8 * 4


def reweigh(runner):
    runner.train_loop.set_weights([1 + runner.iter % 3, 1 + runner.iter % 4])


def test_new_weights_load_nothing_again():
    datasets = Watched(), Watched('web')
    hooks = [Do(after_train_iter=reweigh)]
    run(datasets, 200, hooks, dict(type='WeightedMix'), num_workers=2)
    assert sum(one.count.value for one in datasets) <= 200 + 2 * 8 * 4


class Caching(Watched):
    """As CachedMosaic: a sample depends on what its worker has loaded before."""

    total = 0

    def __getitem__(self, row):
        time.sleep(os.urandom(1)[0] / 255 * 0.004)
        self.total += row
        return dict(super().__getitem__(row), noise=float(self.total))


@pytest.mark.parametrize('hooks', [[], [Do(after_train_iter=reweigh)]])
def test_a_transform_that_caches_repeats_whatever_the_timing(hooks):
    def steps(*seconds):
        datasets = Caching('main', seconds[0]), Caching('web', seconds[1])
        return seen(run(datasets, 60, hooks, dict(type='WeightedMix'), num_workers=3))

    assert steps(0.01, 0) == steps(0, 0.01)
