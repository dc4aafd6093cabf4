"""If main's batches are always full, so are those of a source that says nothing."""

import pytest
from torch.utils.data import BatchSampler

from ..checkpointing.test_formats import FIXTURES
from ..processes import on_ranks
from ..toys import by_iter, loader, seen, source, train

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
