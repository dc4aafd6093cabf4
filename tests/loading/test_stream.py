import multiprocessing
from functools import partial

import pytest
import torch
from mmengine.dataset import DefaultSampler, default_collate
from mmengine.dist import get_rank, get_world_size
from torch.utils.data import DataLoader, IterableDataset

from mmext_omni import ConfigError, DevicePrefetcher, SampleError, build_dataloader
from tests.support.datasets import Table
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toys import (
    Rows,
    Stream,
    by_epoch,
    by_iter,
    loader,
    log_of,
    logged,
    make_runner,
    rows,
    sample,
    seen,
    train,
    weights,
)

EVERY_ITER = dict(type='CheckpointHook', by_epoch=False, interval=1)


def stream(size, **options):
    return dict(dataset=dict(type='Stream', size=size), **options)


@pytest.mark.parametrize('loop', [by_epoch(1), by_iter(5)])
@pytest.mark.parametrize(
    'workers', [dict(), dict(num_workers=1, persistent_workers=True)]
)
def test_an_iterable_dataset_is_a_source(loop, workers):
    def run():
        return train(
            dict(loop, sources=dict(web=stream(4, **workers))), loader(num_workers=1)
        )

    runner = run()
    assert rows(runner, 'web') == [0, 1, 2, 3, 100, 101, 102, 103, 200, 201]
    assert len({noise for step in seen(runner) for noise in step.noise}) == 20
    assert seen(runner) == seen(run())
    assert logged(runner, 'passes/web') == [2]
    assert 'Unused' not in log_of(runner)
    assert multiprocessing.active_children() == []


def shuffled_loader(size=6):
    data = Rows(size, 'web')
    return DataLoader(
        data, 2, sampler=DefaultSampler(data, seed=0), collate_fn=default_collate
    )


@pytest.mark.parametrize(
    'entry',
    [shuffled_loader, dict(type='tests.loading.test_stream.shuffled_loader', size=6)],
)
def test_a_ready_loader_is_reshuffled_on_each_pass(entry):
    runner = train(
        by_epoch(1, sources=dict(web=entry), mix=dict(type='RatioMix', ratio=[1, 2]))
    )
    first, second = rows(runner, 'web')[:6], rows(runner, 'web')[6:12]
    assert sorted(first) == sorted(second) == list(range(6))
    assert first != second


UNSIZED_MAIN = stream(6, batch_size=2, collate_fn=dict(type='default_collate'))


def test_an_unsized_main_needs_a_length_only_where_one_is_used():
    assert train(by_iter(7), UNSIZED_MAIN).iter == 7
    assert train(by_epoch(2, epoch_length=2), UNSIZED_MAIN).iter == 4
    with pytest.raises(
        ConfigError, match="epoch loop .* 'main' has no length. Set epoch_length"
    ):
        train(by_epoch(2), UNSIZED_MAIN)
    with pytest.raises(ConfigError, match='convert_to_iter_based needs'):
        train(
            by_iter(7),
            UNSIZED_MAIN,
            param_scheduler=dict(type='LinearLR', end=1, convert_to_iter_based=True),
        )


def test_any_iterable_can_be_main():
    batches = list(shuffled_loader())
    runner = train(by_epoch(2, source_key='task'), batches)
    assert (runner.iter, len(list(runner.train_dataloader))) == (6, 3)


@pytest.mark.parametrize(
    ('web', 'error', 'message'),
    [
        (stream(0), SampleError, "source 'web' is empty in pass 0"),
        (
            lambda: iter(shuffled_loader()),
            SampleError,
            "source 'web' is empty in pass 1",
        ),
        (lambda: [], ConfigError, "source 'web': its loader has no batch"),
        (
            stream(4, sampler=dict(type='DefaultSampler')),
            ConfigError,
            'Set sampler=None',
        ),
        (stream(4, max_bad_samples=3), ConfigError, 'max_bad_samples=3 has no effect'),
        (
            lambda: DataLoader(Rows(4, broken=[0])),
            SampleError,
            "'web', batch 0 of pass 0: OSError",
        ),
    ],
)
def test_bad_streams(web, error, message):
    with pytest.raises(error, match=message):
        train(by_epoch(1, sources=dict(web=web)))


@pytest.mark.parametrize('workers', [0, 1])
def test_a_stateful_dataloader_resumes_exactly(workers):
    stateful = pytest.importorskip('torchdata.stateful_dataloader')

    def web():
        data = Rows(6, 'web', noisy=workers == 0)
        sampler = DefaultSampler(data, seed=0)
        return stateful.StatefulDataLoader(
            data, 2, sampler=sampler, num_workers=workers, collate_fn=default_collate
        )

    assert_resumes_exactly(by_iter(7, sources=dict(web=web)))


class Bookmarked(Table):
    """Its state stays at the end of a pass, and counts only once when loaded."""

    start = 0

    def __iter__(self):
        self.row, self.start = self.start, 0
        while self.row < self.size:
            self.row += 1
            yield sample('table', self.row, noisy=True)

    def load_state_dict(self, state):
        self.start = state['row']


@pytest.mark.parametrize('kind', [Table, Bookmarked])
@pytest.mark.parametrize('size', [2, 4])
def test_a_stateful_dataset_resumes_exactly_also_after_a_short_batch(kind, size):
    web = dict(dataset=dict(type=kind), batch_size=size)
    assert_resumes_exactly(by_iter(7, sources=dict(web=web)))


@pytest.mark.parametrize('is_wrapped', [False, True])
def test_a_prefetched_stream_resumes_at_its_next_batch(is_wrapped):
    def web():
        if not is_wrapped:
            return build_dataloader(Table(), 2, collate_fn=with_rows, device='meta')
        stateful = pytest.importorskip('torchdata.stateful_dataloader')
        inner = stateful.StatefulDataLoader(Table(), 2, collate_fn=with_rows)
        return DevicePrefetcher(inner, 'meta')

    def with_rows(samples):
        return dict(rows=[one['rows'] for one in samples], inputs=torch.ones(1))

    def trained_on(**options):
        def train_step(batch, optim_wrapper):
            batches.append(batch)
            return {}

        cfg = by_iter(3, sources=dict(web=web))
        batches, runner = [], make_runner(cfg, checkpoint=EVERY_ITER, **options)
        runner.model.train_step = train_step
        runner.train()
        assert all(batch['inputs'].is_meta for batch in batches[1::2])
        return [batch['rows'] for batch in batches[1::2]]

    assert trained_on(work_dir='run') == [[1, 2], [3, 4], [5, 6]]
    assert trained_on(load_from='run/iter_1.pth', resume=True) == [[3, 4], [5, 6]]


def resume_uneven_tables():
    web = dict(dataset=Table())
    web['dataset'].size = [6, 4][get_rank()]
    assert_resumes_exactly(by_iter(7, sources=dict(web=web)))


@pytest.mark.slow
def test_each_rank_resumes_its_own_stream_in_its_own_pass():
    on_ranks(resume_uneven_tables)


def train_on_table(**options):
    cfg = by_iter(
        3, sources=dict(web=dict(dataset=Table(), batch_size=2 // get_world_size()))
    )
    runner = train(cfg, loader(batch_size=2 // get_world_size()), **options)
    return rows(runner, 'web'), log_of(runner)


@pytest.mark.slow
def test_on_another_number_of_ranks_it_starts_a_new_pass_with_a_warning():
    on_ranks(partial(train_on_table, checkpoint=EVERY_ITER, work_dir='run'))
    drawn, log = train_on_table(resume=True, load_from='run/iter_1.pth')
    assert drawn == [1, 2, 3, 4] and 'has no stored state for rank 0 of 1' in log


def test_any_other_stream_starts_a_new_pass_with_a_warning():
    cfg = by_iter(4, sources=dict(web=stream(8)))
    first = train(cfg, checkpoint=EVERY_ITER)
    resumed = train(cfg, resume=True, load_from=f'{first.work_dir}/iter_2.pth')
    assert rows(resumed, 'web') == [100, 101, 102, 103]
    assert "Source 'web' is a stream that cannot seek" in log_of(resumed)


def train_uneven_streams():
    web = dict(dataset=Stream([12, 4][get_rank()]))
    runner = train(by_epoch(2, sources=dict(web=web)))
    return len(seen(runner, 'web')), weights(runner)


@pytest.mark.slow
def test_a_stream_that_ends_earlier_on_one_rank_hangs_no_other():
    first, second = on_ranks(train_uneven_streams)
    assert first == second
    assert first[0] == 6


class Secretive(Table):
    def state_dict(self):
        raise NotImplementedError


def test_a_state_is_not_asked_for_while_nothing_could_save_it():
    runner = train(by_iter(4, sources=dict(web=dict(dataset=dict(type=Secretive)))))
    assert rows(runner, 'web') == [1, 2, 3, 4, 5, 6, 1, 2]


class Batches(IterableDataset):
    """As a WebDataset that ends in `batched(3)`."""

    def __iter__(self):
        for first in range(0, 7, 3):
            own = range(first, min(first + 3, 7))
            yield default_collate([sample('web', row, noisy=False) for row in own])


@pytest.mark.parametrize(
    'options', [dict(), dict(num_workers=1), dict(like='main', sampler=None)]
)
def test_a_stream_that_batches_itself_is_a_source(options):
    web = dict(dataset=Batches(), batch_size=None, **options)
    runner = train(by_iter(4, sources=dict(web=web)), loader(drop_last=True))
    batches = [step.rows for step in seen(runner, 'web')]
    assert batches == [[0, 1, 2], [3, 4, 5], [6], [0, 1, 2]]


def test_a_stream_that_batches_itself_is_main_and_suits_the_builder():
    runner = train(by_iter(3), dict(dataset=Batches(), batch_size=None))
    assert rows(runner) == list(range(7))
    built = build_dataloader(Batches(), None, num_workers=1)
    assert [len(batch['rows']) for batch in built] == [3, 3, 1]


def test_collating_whole_batches_again_fails_with_the_cure():
    main = dict(loader(), dataset=Batches(), batch_size=None, sampler=None)
    with pytest.raises(SampleError, match='set collate_fn=None'):
        train(by_iter(3), main)


def test_beside_a_main_that_batches_itself_a_source_must_name_its_batch_size():
    main = dict(dataset=Batches(), batch_size=None)
    with pytest.raises(ConfigError, match=r"source 'web'.*Set batch_size here"):
        train(by_iter(3, sources=dict(web=dict(dataset=Batches()))), main)


@pytest.mark.parametrize('workers', [{}, dict(num_workers=1, persistent_workers=True)])
def test_the_stream_under_a_ready_loader_is_told_each_pass(workers):
    def ready():
        return DataLoader(Stream(4), 2, collate_fn=default_collate, **workers)

    runner = train(by_iter(5, sources=dict(web=ready)))
    assert rows(runner, 'web') == [0, 1, 2, 3, 100, 101, 102, 103, 200, 201]
