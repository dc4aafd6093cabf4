"""What a run trains on follows from its config, its seed and the iteration."""

import random

import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate

from tests.support.toys import (
    Do,
    Rows,
    by_epoch,
    loader,
    make_runner,
    rows,
    seen,
    source,
    train,
    weights,
)

SOURCES = dict(web=source(7, 'web', batch_size=3))


def shuffling_collate(samples):
    return default_collate(random.sample(samples, len(samples)))


def run(mix='RatioMix', seed=0, **options):
    drawn = []

    def draw(runner):
        drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))

    stages = (
        'before_train',
        'before_train_epoch',
        'before_train_iter',
        'after_train_iter',
        'after_train_epoch',
    )
    runner = train(
        by_epoch(3, sources=SOURCES, mix=dict(type=mix)),
        loader(collate_fn=shuffling_collate, **options),
        [Do(**dict.fromkeys(stages, draw))],
        seed=seed,
        model=dict(type='Net', dropout=0.3),
    )
    return seen(runner), weights(runner), drawn


@pytest.mark.parametrize('mix', ['RatioMix', 'WeightedMix'])
def test_the_worker_count_changes_nothing(mix):
    expected = run(mix)
    assert run(mix, num_workers=1) == expected
    assert run(mix, num_workers=2) == expected
    assert (
        run(mix, num_workers=2, persistent_workers=True, prefetch_factor=5) == expected
    )
    assert (
        run(mix, num_workers=0, persistent_workers=True, prefetch_factor=5) == expected
    )


@pytest.mark.slow
def test_spawned_workers_change_nothing():
    options = dict(
        num_workers=1, persistent_workers=True, multiprocessing_context='spawn'
    )
    assert run(**options) == run()


def test_nothing_repeats_and_the_seed_matters():
    (steps, _, drawn), (other_steps, _, _) = run(), run(seed=1)
    noise = [value for step in steps + other_steps for value in step.noise]
    assert len(set(noise)) == len(noise)
    assert len(set(drawn)) == len(drawn)


def test_augmentation_follows_the_place_and_not_the_batch_size():
    def noise(batch_size):
        runner = train(by_epoch(2), loader(batch_size=batch_size))
        return [value for step in seen(runner) for value in step.noise]

    assert noise(2) == noise(4)


def test_a_hook_that_draws_does_not_move_dropout():
    model = dict(type='Net', dropout=0.5)
    hook = Do(before_train_iter=lambda runner: torch.rand(9))
    assert weights(train(by_epoch(), hooks=[hook], model=model)) == weights(
        train(by_epoch(), model=model)
    )


class GlobalDraws:
    def __init__(self, dataset, seed):
        self.size = len(dataset)

    def __len__(self):
        return self.size

    def __iter__(self):
        return (np.random.randint(self.size) for _ in range(self.size))


def test_a_sampler_that_uses_the_global_generators_is_repeatable_too():
    def drawn(workers):
        return rows(
            train(
                by_epoch(), loader(sampler=dict(type=GlobalDraws), num_workers=workers)
            )
        )

    assert drawn(0) == drawn(2)
    assert drawn(0)[:10] != drawn(0)[10:]


class BatchedRows(Rows):
    def __getitems__(self, indices):
        return [dict(self[row], origins='batched') for row in indices]


def test_a_dataset_that_reads_whole_batches_still_does():
    runner = train(by_epoch(1), dict(loader(), dataset=BatchedRows(4)))
    assert seen(runner)[0].origins == ['batched'] * 2


def test_a_step_seeds_no_backend_that_is_not_in_use(monkeypatch):
    seeds = []
    runner = make_runner(by_epoch(1))
    monkeypatch.setattr(torch.mps, 'manual_seed', seeds.append)
    runner.train()
    assert seeds == []
    torch.manual_seed(7)
    assert seeds == [7]
