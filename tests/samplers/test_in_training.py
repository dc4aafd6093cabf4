import pytest
from mmengine.dist import get_rank

from mmext_omni import ConfigError
from tests.support.processes import Ranks, on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toys import (
    Rows,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    rows,
    train,
    weights,
)

BY_CLASS = dict(
    type='MPerClassSampler', m_per_class=2, batch_size=4, labels=[0, 1, 2] * 4
)


@pytest.mark.parametrize('sampler', [dict(type='OmniSampler'), BY_CLASS])
def test_the_stock_loop_sees_the_same_rows(sampler):
    main = loader(12, batch_size=4, sampler=sampler)
    assert rows(train(dict(by_epoch=True, max_epochs=3), main)) == rows(
        train(by_epoch(3), main)
    )


def test_m_per_class_resumes_exactly():
    assert_resumes_exactly(by_iter(7), loader(12, batch_size=4, sampler=BY_CLASS))


def test_m_per_class_must_know_the_real_batch_size():
    with pytest.raises(ConfigError, match="'main': its batch_size is 2, but .* is 4"):
        train(by_epoch(), loader(12, sampler=BY_CLASS))


def train_on_parts(train_cfg, sampler, sizes=(7, 3)):
    part = Rows(sizes[get_rank()], shift=100 * get_rank())
    part.labels = [row % 2 for row in range(len(part))]
    runner = train(train_cfg, dict(loader(sampler=sampler), dataset=part))
    return rows(runner)


@pytest.mark.slow
@pytest.mark.parametrize('train_cfg', [by_epoch(1), dict(by_epoch=True, max_epochs=1)])
@pytest.mark.parametrize(
    'sampler', [dict(type='OmniSampler'), dict(type='MPerClassSampler', m_per_class=2)]
)
def test_uneven_parts_neither_hang_nor_lose_rows(train_cfg, sampler):
    first, second = on_ranks(train_on_parts, train_cfg, dict(sampler, presharded=True))
    assert len(first) == len(second)
    assert set(first + second) == {*range(7), 100, 101, 102}


@pytest.mark.slow
@pytest.mark.parametrize(
    ('sampler', 'sizes', 'message'),
    [
        (dict(type='DefaultSampler'), (7, 3), 'DefaultSampler would split again'),
        (dict(type='OmniSampler', presharded=True), (7, 0), 'empty on some rank'),
    ],
)
def test_bad_parts_are_refused_on_every_rank(sampler, sizes, message):
    for error in Ranks(train_on_parts, by_epoch(1), sampler, sizes).outcomes():
        assert message in str(error)


def resize_one_part(all_ranks_restart):
    def resize(runner):
        if get_rank() == 1:
            runner.train_dataloader.dataset.size = 8
        if get_rank() == 1 or all_ranks_restart:
            runner.train_loop.restart_workers()

    part = Rows(6, shift=100 * get_rank())
    main = dict(loader(sampler=dict(type='OmniSampler', presharded=True)), dataset=part)
    runner = train(by_iter(6), main, [at_iter(1, resize)])
    return rows(runner)[4:], runner.train_loop.steps, weights(runner)


@pytest.mark.slow
@pytest.mark.parametrize('all_ranks_restart', [True, False])
def test_a_part_that_changes_size_starts_a_new_pass_on_all_ranks(all_ranks_restart):
    first, second = on_ranks(resize_one_part, all_ranks_restart)
    assert sorted(first[0][:6]) == list(range(6))
    assert sorted(second[0]) == list(range(100, 108))
    assert first[1:] == second[1:]
