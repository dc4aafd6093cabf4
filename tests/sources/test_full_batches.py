"""A source that says nothing has full batches, wherever a short one would do harm."""

import pytest
from torch.utils.data import BatchSampler

from tests.support.processes import on_ranks
from tests.support.toys import FIXTURES, by_epoch, by_iter, loader, seen, source, train

FULL = [dict(drop_last=True), dict(sampler=dict(type='InfiniteSampler'))]


def batches_of_web(main, web, iterations=6):
    runner = train(by_iter(iterations, sources=dict(web=web)), loader(**main))
    return [step.rows for step in seen(runner, 'web')]


@pytest.mark.parametrize('main', FULL)
def test_a_short_batch_is_filled_from_its_own_pass(main):
    filled, plain = (batches_of_web(one, source(5, 'web')) for one in (main, {}))
    assert [len(rows) for rows in plain] == [2, 2, 1] * 2
    plain[2].append(plain[0][0])
    plain[5].append(plain[3][0])
    assert filled == plain


@pytest.mark.parametrize('main', FULL)
@pytest.mark.parametrize('like', [{}, dict(like='main')])
def test_a_source_smaller_than_a_batch_trains(main, like):
    batches = batches_of_web(dict(main, batch_size=4), source(3, 'web', **like))
    assert {len(rows) for rows in batches} == {4}
    assert {row for rows in batches for row in rows} == {0, 1, 2}


@pytest.mark.parametrize('main', FULL)
@pytest.mark.parametrize('like', [{}, dict(like='main')])
def test_so_is_one_of_a_source_with_its_own_sampler(main, like):
    web = source(5, 'web', sampler=dict(type='DefaultSampler'), **like)
    assert {len(rows) for rows in batches_of_web(main, web)} == {2}


@pytest.mark.parametrize(
    'own',
    [
        dict(drop_last=False),
        dict(batch_sampler=dict(type=BatchSampler, drop_last=False)),
    ],
)
def test_a_source_that_says_otherwise_is_left_alone(own):
    batches = batches_of_web(FULL[0], source(5, 'web', **own), 3)
    assert [len(rows) for rows in batches] == [2, 2, 1]


@pytest.mark.slow
def test_on_two_ranks():
    ranks = on_ranks(batches_of_web, FULL[0], source(5, 'web'), 2)
    assert {len(rows) for batches in ranks for rows in batches} == {2}
    assert {row for batches in ranks for rows in batches for row in rows} == {*range(5)}


def run(**options):
    saver = dict(type='CheckpointHook', by_epoch=False, interval=4)
    cfg = by_iter(7, sources=dict(web=source(5, 'web')))
    return train(cfg, loader(drop_last=True), checkpoint=saver, **options)


@pytest.mark.parametrize('format_1', [False, True])
def test_a_resume_fills_the_same_rows(format_1):
    """In format 1, the pass before the checkpoint ended on a batch of one."""
    whole = run()
    folder = FIXTURES / 'format_1_short_batch' if format_1 else whole.work_dir
    resumed = run(resume=True, load_from=f'{folder}/iter_4.pth')
    assert seen(resumed) == seen(whole)[8:]


def test_beside_batch_norm_no_source_has_a_batch_of_one():
    cfg = by_iter(6, sources=dict(web=source(5, 'web')))
    runner = train(cfg, model=dict(type='Net', norm=True))
    assert {len(step.rows) for step in seen(runner)} == {2}


@pytest.mark.parametrize('sizes', [(4, 7), (7, 4)])
def test_the_port_of_a_loop_over_several_loaders_has_full_batches(sizes):
    """The longer source reaches its last row only in the second epoch."""
    mix = dict(type='JointMix', combine='tuple', length='min')
    cfg = by_epoch(3, sources=dict(web=source(sizes[1], 'web')), mix=mix)
    runner = train(cfg, loader(sizes[0]), model=dict(type='ManyBatchNet', norm=True))
    assert [len(step.rows) for step in seen(runner)] == [2] * 12


def test_a_concatenated_batch_always_has_its_quota():
    web = source(5, 'web', batch_size=3)
    runner = train(
        by_iter(8, sources=dict(web=web), mix=dict(type='JointMix')), loader(7)
    )
    assert {tuple(step.origins) for step in seen(runner)} == {
        ('main',) * 2 + ('web',) * 3
    }
