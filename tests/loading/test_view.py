"""The four ways in which the toolboxes' hooks touch the train loader."""

import itertools

import pytest
from mmengine.dataset import DefaultSampler
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from tests.support.toys import (
    Do,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    make_runner,
    rows,
    seen,
    source,
    train,
    weights,
)

WEB = dict(web=source(6, 'web'))
PERSISTENT = dict(num_workers=2, persistent_workers=True)
WORKERS = [dict(), dict(num_workers=2), PERSISTENT]


def origins(runner):
    return [step.origins[0] for step in seen(runner, 'main')]


def test_reading_the_loader():
    batched = dict(type='torch.utils.data.BatchSampler', drop_last=False)
    cfg = by_epoch(sources=WEB, mix=dict(type='WeightedMix'))
    view = make_runner(
        cfg, loader(batch_sampler=batched, **PERSISTENT)
    ).train_dataloader
    assert isinstance(view, DataLoader)
    assert isinstance(view.batch_sampler.sampler, DefaultSampler)
    assert view.dataset.metainfo == dict(origin='main')
    assert (len(view), view.batch_size, view.num_workers) == (8, 2, 2)
    assert len(list(view)) == 8


@pytest.mark.parametrize('workers', WORKERS)
@pytest.mark.parametrize('careful', [True, False])
def test_switching_the_pipeline(workers, careful):
    def switch(runner):
        view = runner.train_dataloader
        if runner.epoch == 1:
            view.dataset.origin = 'late'
            if not careful:
                view._iterator = None
            elif getattr(view, 'persistent_workers', False) is True:
                view._DataLoader__initialized = False
                view._iterator = None
        elif runner.epoch == 2 and careful:
            view._DataLoader__initialized = True

    cfg = by_epoch(3, sources=WEB)
    runner = train(cfg, loader(**workers), [Do(before_train_epoch=switch)])
    assert origins(runner) == ['main'] * 5 + ['late'] * 10
    assert rows(runner) == rows(train(cfg))


@pytest.mark.parametrize('stage', ['before_train_iter', 'after_train_iter'])
def test_restart_workers_takes_effect_at_the_next_iteration(stage):
    def switch(runner):
        runner.train_dataloader.dataset.origin = 'late'
        runner.train_loop.restart_workers()

    cfg = by_iter(7, sources=WEB)
    runner = train(cfg, loader(**PERSISTENT), [at_iter(2, switch, stage)])
    assert origins(runner) == ['main'] * 3 + ['late'] * 4
    assert [s.noise for s in seen(runner)] == [s.noise for s in seen(train(cfg))]


def test_a_dataset_that_shrinks_starts_a_new_pass():
    def shrink(runner):
        runner.train_dataloader.dataset.size = 4
        runner.train_loop.restart_workers()

    runner = train(by_iter(4), loader(**PERSISTENT), [at_iter(1, shrink)])
    assert sorted(rows(runner)[4:]) == [0, 1, 2, 3]


@pytest.mark.parametrize('workers', WORKERS)
def test_assigning_a_new_loader(workers):
    def replace(runner):
        if runner.epoch == 1:
            new = loader(6, 'new', batch_size=3, **workers)
            runner.train_loop.dataloader = Runner.build_dataloader(new, seed=3)

    cfg = by_epoch(2, sources=WEB, epoch_length=4)
    runner = train(cfg, loader(**workers), [Do(before_train_epoch=replace)])
    assert origins(runner) == ['main'] * 4 + ['new'] * 4
    assert sorted(rows(runner, 'main')[8:14]) == list(range(6))
    assert (len(runner.train_dataloader), runner.train_dataloader.batch_size) == (4, 3)
    assert seen(runner, 'web') == seen(train(cfg), 'web')


@pytest.mark.parametrize('workers', [dict(), PERSISTENT])
@pytest.mark.parametrize('sampler', ['DefaultSampler', 'InfiniteSampler'])
@pytest.mark.parametrize('built', [False, True])
def test_iterating_the_loader_does_not_move_training(workers, sampler, built):
    peeked = []

    def peek(runner):
        view = runner.train_loop.dataloader
        view.sampler.set_epoch(77)
        assert len(list(itertools.islice(view.sampler, 3))) == 3
        peeked.extend(batch['origins'][0] for batch in itertools.islice(view, 2))

    def run(*hooks):
        main = loader(sampler=dict(type=sampler), **workers)
        main = Runner.build_dataloader(main, seed=0) if built else main
        runner = train(by_epoch(2, sources=WEB, epoch_length=3), main, hooks)
        return seen(runner), weights(runner)

    assert run(Do(after_train_epoch=peek)) == run()
    assert peeked == ['main'] * 4


def test_the_sampler_shows_what_a_hook_has_set():
    view = make_runner(by_epoch()).train_dataloader
    view.sampler.shuffle = False
    assert list(view.sampler) == list(range(10))
