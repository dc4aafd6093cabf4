from functools import partial

import pytest

from mmext_omni import SampleError, build_dataloader
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toys import (
    Rows,
    by_epoch,
    by_iter,
    loader,
    log_of,
    logged,
    rows,
    seen,
    source,
    train,
)


def with_broken(budget, broken=(1, 4)):
    return dict(web=source(8, 'web', broken=broken, max_bad_samples=budget))


def test_a_failing_row_is_swapped_for_the_same_one_on_every_run():
    cfg = by_epoch(3, sources=with_broken(2))
    runner = train(cfg)
    assert seen(runner) == seen(train(cfg, loader(num_workers=2)))
    assert len(rows(runner, 'web')) == 30
    assert not {1, 4} & set(rows(runner, 'web'))
    assert log_of(runner).count("source 'web', index 4: OSError: cannot decode") == 1
    assert logged(runner, 'bad_samples/web') == [2]


@pytest.mark.parametrize(
    ('budget', 'broken'), [(1, (1, 4)), (3, range(8)), (99, range(8))]
)
def test_the_run_stops_when_the_budget_is_spent(budget, broken):
    with pytest.raises(
        SampleError, match=f"(?s)source 'web', index.*max_bad_samples.*{budget}"
    ):
        train(by_epoch(3, sources=with_broken(budget, broken)))


def test_the_count_survives_a_resume():
    whole = assert_resumes_exactly(by_iter(6, sources=with_broken(2)))
    assert logged(whole, 'bad_samples/web') == [2]


def test_on_main_and_in_the_builder():
    assert 3 not in rows(train(by_epoch(1), loader(broken=[3], max_bad_samples=1)))
    batches = build_dataloader(Rows(4, broken=[3]), 4, shuffle=False, max_bad_samples=1)
    assert next(iter(batches))['rows'][3] in (0, 1, 2)


class Batched(Rows):
    def __getitems__(self, indices):
        return [self[row] for row in indices]


class OnlyOneAtATime(Rows):
    def __getitems__(self, indices):
        if len(indices) > 1:
            raise OSError('the server refused')
        return [self[indices[0]]]


class NeverInBatches(Rows):
    def __getitems__(self, indices):
        raise OSError('the server refused')


@pytest.mark.parametrize('budget', [0, 2])
@pytest.mark.parametrize('kind', [OnlyOneAtATime, NeverInBatches])
def test_an_error_of_getitems_names_the_source(kind, budget):
    web = dict(dataset=kind(8), max_bad_samples=budget)
    with pytest.raises(SampleError, match="source 'web', ind.*the server refused"):
        train(by_epoch(sources=dict(web=web)))


def test_a_row_that_spoils_getitems_is_found_and_swapped():
    def run(budget):
        web = dict(dataset=Batched(8, broken=[4]), max_bad_samples=budget)
        return train(by_epoch(sources=dict(web=web)))

    assert rows(run(1), 'web') == rows(
        train(by_epoch(sources=with_broken(1, [4]))), 'web'
    )
    with pytest.raises(SampleError, match="source 'web', index 4: OSError"):
        run(0)


class Columns(Rows):
    def __getitems__(self, indices):
        return dict(rows=[self[row]['rows'] for row in indices])


def test_getitems_may_give_columns():
    def first(budget):
        options = dict(shuffle=False, max_bad_samples=budget, collate_fn=dict, seed=0)
        return next(iter(build_dataloader(Columns(4, broken=[1]), 2, **options)))

    assert first(1)['rows'] in ([0, 0], [0, 2], [0, 3])
    with pytest.raises(SampleError, match='index 1: OSError'):
        first(0)


def count_bad_rows(**options):
    main = loader(999, shuffle=False, broken=[0, 1, 3], max_bad_samples=5)
    runner = train(by_iter(4), main, **options)
    return logged(runner, 'bad_samples/main')


@pytest.mark.slow
def test_each_rank_resumes_with_its_own_bad_rows():
    saver = dict(type='CheckpointHook', by_epoch=False, interval=2)
    whole = on_ranks(partial(count_bad_rows, checkpoint=saver, work_dir='run'))
    resumed = on_ranks(partial(count_bad_rows, resume=True, load_from='run/iter_2.pth'))
    assert resumed == whole == [[1], [2]]


def test_a_source_whose_rows_all_fail_gets_a_short_refusal():
    main = loader(100_000, broken=range(100_000), max_bad_samples=10**9)
    with pytest.raises(SampleError, match='1,000 rows failed.*max_bad_samples') as told:
        train(by_iter(1), main)
    assert len(str(told.value)) < 300
