"""Real ranks, on gloo."""

import pytest
import torch
import torch.distributed as dist

from mmext_omni import ConfigError
from tests.support.processes import Ranks, on_ranks
from tests.support.resuming import EVERY_ITER, MIXES, assert_resumes_exactly
from tests.support.toys import (
    Do,
    by_epoch,
    by_iter,
    loader,
    order,
    rows,
    seen,
    sgd,
    source,
    train,
    weights,
)

pytestmark = pytest.mark.slow

TWO_HEADS = dict(model=dict(type='Net', heads=('main', 'web'), dropout=0.2))
WEB = dict(web=source(12, 'web'))


def train_two_heads(mix, find_unused=True):
    runner = train(
        by_epoch(2, sources=WEB, mix=mix),
        loader(8, num_workers=1),
        optim_wrapper=sgd(accumulative_counts=2),
        randomness=dict(seed=None, diff_rank_seed=True),
        find_unused_parameters=find_unused,
        **TWO_HEADS,
    )
    return order(runner), weights(runner), rows(runner, 'web')


@pytest.mark.parametrize('mix', MIXES)
def test_a_head_per_source_trains_in_step(mix):
    (order0, weights0, rows0), (order1, weights1, rows1) = on_ranks(
        train_two_heads, MIXES[mix]
    )
    assert order0 == order1
    assert weights0 == weights1
    assert not set(rows0[:6]) & set(rows1[:6])


def test_the_message_says_where_find_unused_parameters_goes():
    for error in Ranks(train_two_heads, dict(type='RatioMix'), False).outcomes():
        assert isinstance(error, ConfigError)
        assert 'find_unused_parameters=True' in str(error)
        assert 'model_wrapper_cfg' in str(error)


def resume_everywhere(mix):
    assert_resumes_exactly(
        by_epoch(2, epoch_length=3, sources=WEB, mix=mix),
        randomness=dict(seed=None, diff_rank_seed=True),
        find_unused_parameters=True,
        **TWO_HEADS,
    )
    return 'exact'


@pytest.mark.parametrize('mix', ['ratio', 'even'])
def test_two_ranks_resume_exactly(mix):
    assert on_ranks(resume_everywhere, MIXES[mix]) == ['exact'] * 2


def train_global_batches(sampler, work_dir, resume_from=None):
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    runner = train(
        by_iter(9, sources=WEB, mix=MIXES['random']),
        loader(16, batch_size=4 // world_size, sampler=dict(type=sampler)),
        checkpoint=EVERY_ITER,
        work_dir=work_dir,
        resume=resume_from is not None,
        load_from=resume_from,
    )
    return seen(runner), weights(runner)


def global_batches(outcomes):
    steps = zip(*(steps for steps, _ in outcomes))
    return [
        sorted(
            pair for part in step for pair in zip(part.origins, part.rows, part.noise)
        )
        for step in steps
    ]


@pytest.mark.parametrize(
    'sampler', ['DefaultSampler', 'InfiniteSampler', 'OmniSampler']
)
@pytest.mark.parametrize(('before', 'after'), [(2, 1), (1, 2)])
def test_another_world_size_gets_the_same_global_batches(sampler, before, after):
    whole = on_ranks(train_global_batches, sampler, 'whole', world_size=before)
    resumed = on_ranks(
        train_global_batches, sampler, 'resumed', 'whole/iter_3.pth', world_size=after
    )
    assert global_batches(resumed) == global_batches(whole)[3:]
    torch.testing.assert_close(resumed[0][1], whole[0][1], rtol=1e-4, atol=1e-6)


def train_uneven():
    main = loader(5, sampler=dict(type='DefaultSampler', round_up=False))
    return rows(train(by_epoch(2), main))


def test_ranks_with_uneven_samplers_make_the_same_steps_and_lose_no_row():
    first, second = on_ranks(train_uneven)
    assert set(first[:3] + second[:4]) == set(range(5))


def count_collectives():
    counts = []
    group = dist.group.WORLD
    count = Do(
        after_train_iter=lambda _: counts.append(group._get_sequence_number_for_group())
    )
    saver = dict(type='OmniCheckpointHook')
    train(
        by_iter(12, sources=WEB, mix=MIXES['random']), hooks=[count], checkpoint=saver
    )
    return counts


def test_the_gradient_is_the_only_collective_of_a_step():
    counts, _ = on_ranks(count_collectives)
    assert counts[-1] - counts[3] == 8
