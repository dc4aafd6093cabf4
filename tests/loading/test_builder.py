import multiprocessing
import os
import random

import pytest
from mmengine.dataset import default_collate
from torch.utils.data import DataLoader, get_worker_info

from mmext_omni import ConfigError, MPerClassSampler, build_dataloader, worker_shard
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toys import (
    Rows,
    Stream,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    seen,
    train,
    weights,
)


def column(batches, key='rows'):
    return [value for batch in batches for value in batch[key]]


@pytest.mark.parametrize(
    'workers', [dict(), dict(num_workers=2, persistent_workers=True)]
)
def test_the_stock_runner_gets_what_the_omni_loop_gets(workers):
    def built():
        config = dict(type='Rows', size=10)
        return build_dataloader(
            config, 2, seed=0, collate_fn=dict(type='default_collate'), **workers
        )

    assert isinstance(built(), DataLoader)
    stock = train(dict(by_epoch=True, max_epochs=3), built())
    for main in (built(), loader(sampler=dict(type='OmniSampler'))):
        ours = train(by_epoch(3), main)
        assert [step[1:] for step in seen(ours)] == [step[1:] for step in seen(stock)]
        assert weights(ours) == weights(stock)


def test_without_a_seed_it_takes_the_runs_and_resumes_exactly():
    main = build_dataloader(Rows(6), 2, collate_fn=default_collate)
    again = build_dataloader(Rows(6), 2, collate_fn=default_collate)
    assert_resumes_exactly(by_iter(5), main=main, resumed_with=dict(main=again))


class Caching(Rows):
    def __getitem__(self, row):
        return dict(super().__getitem__(row), loads=self.loads)


@pytest.mark.parametrize('sets_epoch', [True, False])
def test_persistent_workers_keep_their_cache_while_epochs_differ(sets_epoch):
    batches = build_dataloader(Caching(8), 2, 1, persistent_workers=True, seed=0)
    epochs = []
    for epoch in range(2):
        if sets_epoch:
            batches.sampler.set_epoch(epoch)
        epochs.append(list(batches))
    first, second = epochs
    assert set(column(first, 'pids')) == set(column(second, 'pids')) != {os.getpid()}
    assert column(second, 'loads')[0] == 9
    assert column(first) != column(second)
    assert not set(column(first, 'noise')) & set(column(second, 'noise'))
    batches.sampler.set_epoch(0)
    assert column(batches, 'noise') == column(first, 'noise')


def test_a_toolbox_hook_restarts_its_workers_under_the_stock_loop():
    def switch(runner):
        runner.train_dataloader.dataset.origin = 'late'
        runner.train_dataloader._iterator = None

    main = build_dataloader(
        Rows(4), 2, 1, persistent_workers=True, collate_fn=default_collate
    )
    runner = train(
        dict(by_epoch=True, max_epochs=2),
        main,
        [at_iter(2, switch, 'before_train_epoch')],
    )
    assert [step.origins[0] for step in seen(runner)] == ['main'] * 2 + ['late'] * 2


def test_an_abandoned_pass_or_loader_leaves_no_worker():
    for persistent in (False, True):
        next(iter(build_dataloader(Rows(40), 2, 2, persistent_workers=persistent)))
        assert multiprocessing.active_children() == []


def test_loading_in_this_process_leaves_its_generators_alone():
    batches, before = build_dataloader(Rows(4), 2, seed=0), random.getstate()
    assert len(list(batches)) == 2
    assert random.getstate() == before


def test_the_datasets_own_attributes():
    data = Rows(8)
    data.m_per_class, data.labels, data.collate_fn = 2, [0, 1] * 4, len
    data.split_huge_listfile_byrank = True
    batches = build_dataloader(data, 4)
    assert isinstance(batches.sampler, MPerClassSampler)
    assert (batches.sampler.batch_size, batches.sampler.presharded) == (4, True)
    assert list(batches) == [4, 4]
    plain = build_dataloader(
        data, 3, m_per_class=0, replace=True, collate_fn=type, drop_last=True
    )
    assert (plain.sampler.replace, list(plain)) == (True, [list, list])


def shapes_on_a_rank():
    split = build_dataloader(Rows(12), 2, num_gpus=2)
    whole = build_dataloader(Rows(12), 2, 1, dist=False, num_gpus=2)
    return column(split), len(column(whole)), whole.batch_size, whole.num_workers


@pytest.mark.slow
def test_dist_and_num_gpus():
    (first, *whole), (second, *_) = on_ranks(shapes_on_a_rank)
    assert sorted(first + second) == list(range(12))
    assert whole == [12, 4, 2]


def mark(worker_id):
    get_worker_info().dataset.origin = f'worker{worker_id}'


def read_table(**options):
    batches = list(build_dataloader(Stream(13), 2, worker_init_fn=mark, **options))
    return column(batches), set(column(batches, 'origins')), worker_shard()


def read_table_four_ways():
    return [
        read_table(),
        read_table(num_workers=2),
        read_table(num_workers=1, multiprocessing_context='spawn'),
        read_table(dist=False),
    ]


@pytest.mark.slow
def test_worker_shard_covers_a_table_once_and_worker_init_fn_runs():
    first, second = on_ranks(read_table_four_ways)
    for ours, theirs in zip(first[:3], second[:3]):
        assert sorted(ours[0] + theirs[0]) == list(range(13))
    assert second[1][1:] == ({'worker0', 'worker1'}, (1, 2))
    assert second[3][0] == list(range(13))


def test_a_persistent_stream_hears_of_each_epoch():
    def two_passes():
        batches = build_dataloader(Stream(4), 2, 1, persistent_workers=True, seed=0)
        return list(batches) + list(batches)

    assert column(two_passes()) == [0, 1, 2, 3, 100, 101, 102, 103]
    noise = column(two_passes(), 'noise')
    assert len(set(noise)) == 8
    assert noise == column(two_passes(), 'noise')


@pytest.mark.parametrize(
    ('dataset', 'settings', 'message'),
    [
        (Rows(4), dict(batch_size=0), 'batch_size must be'),
        (Rows(0), dict(batch_size=1), 'empty dataset'),
        (
            Rows(4),
            dict(batch_size=2, m_per_class=2, replace=True),
            'replace=True has no effect',
        ),
        (
            Rows(4),
            dict(batch_size=2, shuffle=True, sampler=[0]),
            'with your own sampler',
        ),
        (Stream(4), dict(batch_size=2, shuffle=True), 'with an iterable dataset'),
        (
            Rows(4),
            dict(batch_size=2, collate_fn=dict(type='nope')),
            "found no function 'nope'",
        ),
    ],
)
def test_bad_settings(dataset, settings, message):
    with pytest.raises(ConfigError, match=message):
        build_dataloader(dataset, **settings)
