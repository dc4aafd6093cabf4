"""Schedules, caps and `set_weights`, in a real run."""

import pytest
from mmengine.dist import get_rank

from mmext_omni import ConfigError
from tests.support.processes import Ranks, on_ranks
from tests.support.resuming import assert_resumes_exactly, demanding_run
from tests.support.toys import (
    Do,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    log_of,
    order,
    seen,
    source,
    train,
    weights,
)

WEB = dict(web=source(8, 'web'))
READ_AHEAD = dict(num_workers=2, persistent_workers=True, prefetch_factor=4)
RAMP = dict(by='epoch', mode='linear', points=[(0, [0, 1]), (1.5, [1, 0])])
CHANGING = dict(
    stages=dict(schedule=dict(by='fraction', points=[(0, [0, 1]), (0.5, [3, 1])])),
    ramp=dict(schedule=RAMP, order='even'),
    capped=dict(max_passes=dict(web=0.5), order='even'),
    hook=dict(hold=2, order='even'),
)


def weighted(**settings):
    return dict(type='WeightedMix', **settings)


def reweight_from_validation():
    def reweight(runner, metrics):
        runner.train_loop.set_weights([metrics['error'], 0.05 * runner.iter])

    return [Do(with_args=True, after_val_epoch=reweight)]


def resume_everywhere(kind):
    cfg = by_epoch(3, epoch_length=3, sources=WEB, mix=weighted(**CHANGING[kind]))
    make_hooks = reweight_from_validation if kind == 'hook' else list
    whole = assert_resumes_exactly(cfg, make_hooks=make_hooks)
    pooled = demanding_run(cfg, loader(6, **READ_AHEAD), make_hooks())
    pooled.train()
    return seen(pooled) == seen(whole), order(whole), weights(whole)


@pytest.mark.slow
@pytest.mark.parametrize('world_size', [1, 2])
@pytest.mark.parametrize('kind', CHANGING)
def test_it_resumes_exactly_whatever_the_ranks_and_workers(kind, world_size):
    outcomes = on_ranks(resume_everywhere, kind, world_size=world_size)
    assert outcomes == [(True, *outcomes[0][1:])] * world_size
    assert set(outcomes[0][1]) == {'main', 'web'}


@pytest.mark.parametrize(
    ('kind', 'row'), [('stages', '62.5% 1.25'), ('capped', '25.0% 0.50')]
)
def test_the_table_shows_it(kind, row):
    runner = train(by_iter(8, sources=WEB, mix=weighted(**CHANGING[kind])))
    assert f'web 8 2 {row}' in ' '.join(log_of(runner).split())


@pytest.mark.parametrize('stage', ['before_train_iter', 'after_train_iter'])
@pytest.mark.parametrize(('hold', 'first'), [(1, 4), (3, 6)])
def test_set_weights_takes_effect_next_whatever_was_read_ahead(stage, hold, first):
    switch = at_iter(
        3, lambda runner: runner.train_loop.set_weights(dict(main=0, web=2)), stage
    )
    cfg = by_iter(9, sources=WEB, mix=weighted(weights=[1, 0], hold=hold))
    runner = train(cfg, loader(**READ_AHEAD), [switch])
    assert order(runner) == ['main'] * first + ['web'] * (9 - first)
    assert seen(runner, 'web') == seen(train(by_iter(9 - first, sources=WEB)), 'web')
    assert 'Source weights from iteration 4: main: 0.0%, web: 100.0%' in log_of(runner)


def set_to(*weights):
    return at_iter(1, lambda runner: runner.train_loop.set_weights(*weights))


def test_set_weights_refuses_bad_weights_and_other_mixes():
    with pytest.raises(ConfigError, match="unknown source 'wbe'"):
        train(by_iter(sources=WEB, mix=weighted()), hooks=[set_to(dict(main=1, wbe=1))])
    with pytest.raises(
        ConfigError, match='needs a WeightedMix, but the mix is a RatioMix'
    ):
        train(by_iter(sources=WEB), hooks=[set_to([1, 1])])


def disagree(everyone_calls):
    hooks = [set_to([1, 1 + get_rank()])] if everyone_calls or get_rank() == 0 else []
    train(by_iter(sources=WEB, mix=weighted()), hooks=hooks)


@pytest.mark.slow
def test_ranks_with_different_weights_all_get_an_error():
    for error in Ranks(disagree, True).outcomes():
        assert isinstance(error, ConfigError)
        assert 'the ranks called set_weights differently' in str(error)


@pytest.mark.slow
def test_a_rank_that_calls_alone_gets_an_error():
    error, _ = Ranks(disagree, False).outcomes()
    assert 'rank 0 called set_weights, but not every rank did' in str(error)


def test_weights_that_are_set_at_every_iteration_do_not_flood_the_log():
    hook = Do(after_train_iter=lambda r: r.train_loop.set_weights([1, 1 + r.iter]))
    runner = train(by_iter(160, sources=WEB, mix=weighted()), hooks=[hook])
    lines = [line for line in log_of(runner).splitlines() if 'weights from' in line]
    assert len(lines) == 50 + 3
    assert 'iteration 151: main: 0.7%, web: 99.3% (set at each' in lines[-1]
