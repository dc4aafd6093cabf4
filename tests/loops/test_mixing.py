"""Iterations, steps, passes and logs, with several sources."""

import copy

import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.structures import BaseDataElement

import mmext_omni
from mmext_omni import MIXES, ConfigError, Mix
from mmext_omni.loading.source_key import tag_batch
from tests.support.toys import (
    Do,
    Rows,
    by_epoch,
    by_iter,
    loader,
    log_of,
    logged,
    make_runner,
    net,
    order,
    rows,
    seen,
    sgd,
    source,
    train,
    validation,
)

WEB = dict(web=source(6, 'web'))


def ratio(*counts):
    return dict(type='RatioMix', ratio=list(counts))


def test_omnisource_order_keeps_its_phase_across_odd_epochs():
    sources = {name: source(4, name) for name in 'ABC'}
    cfg = by_epoch(2, sources=sources, mix=ratio(2, 1, 1, 1), main_name='M')
    runner = train(cfg, loader(6, 'M'))
    assert ''.join(order(runner)) == 'MABCM' * 3
    assert all(set(step.origins) == {step.source} for step in seen(runner))
    assert (runner.iter, len(runner.train_dataloader)) == (6, 3)


def test_hooks_fire_once_an_iteration_with_the_first_batch():
    calls = []

    def note(runner, data_batch, **_):
        calls.append(
            (mmext_omni.current_source(), data_batch['origins'][0], len(seen(runner)))
        )

    hook = Do(with_args=True, before_train_iter=note, after_train_iter=note)
    train(by_iter(2, sources=WEB, mix=ratio(1, 2)), hooks=[hook])
    assert calls == [('main', 'main', steps) for steps in (0, 3, 3, 6)]
    assert mmext_omni.current_source() is None


def test_adding_a_source_leaves_the_schedule_and_the_other_sources_alone():
    def run(sources):
        scheduler = dict(type='CosineAnnealingLR', convert_to_iter_based=True)
        return train(by_epoch(3, sources=sources), param_scheduler=scheduler)

    alone, two, three = run(None), run(WEB), run(dict(new=source(4, 'new'), **WEB))
    assert logged(alone, 'lr') == logged(three, 'lr')
    assert seen(alone) == seen(three, 'main')
    assert seen(two, 'web') == seen(three, 'web')


def test_each_source_is_reshuffled_on_each_of_its_own_passes():
    sources = dict(web=source(14, 'web'), twin=source(14, 'twin'))
    runner = train(by_epoch(7, sources=sources), loader(8))  # 4 batches against 7
    web = rows(runner, 'web')
    passes = [tuple(web[start : start + 14]) for start in range(0, 56, 14)]
    assert all(sorted(one) == list(range(14)) for one in passes)
    assert len(set(passes)) == 4
    assert web != rows(runner, 'twin')


def test_sources_may_be_a_list_or_switched_off():
    listed = train(by_iter(1, sources=[source(4, 'x'), None, source(4, 'y')]))
    assert order(listed) == ['main', 'aux0', 'aux2']
    assert order(train(by_iter(1, sources=dict(web=None)))) == ['main']


def test_a_source_inherits_batch_size_but_may_set_its_own_parts():
    own = source(
        9,
        'own',
        batch_size=4,
        drop_last=True,
        sampler=dict(type='DefaultSampler', shuffle=False),
    )
    runner = train(by_iter(3, sources=dict(WEB, own=own)), loader(batch_size=3))
    assert [len(step.rows) for step in seen(runner, 'web')] == [3, 3, 3]
    assert rows(runner, 'own') == [*range(8), *range(4)]


def test_an_endless_sampler_runs_on_and_its_pass_is_its_rows():
    main = loader(5, sampler=dict(type='InfiniteSampler', shuffle=False))
    runner = train(by_epoch(2), main)
    assert len(runner.train_dataloader) == 3
    assert rows(runner) == [0, 1, 2, 3, 4] * 2 + [0, 1]


class Counting:
    """Endless, though it has a length, and no relative of InfiniteSampler."""

    def __init__(self, dataset, seed):
        self.size = len(dataset)

    def __len__(self):
        return self.size

    def __iter__(self):
        return (number % self.size for number in range(10**9))


def test_an_unknown_endless_sampler_is_found_out():
    runner = train(by_epoch(2), loader(3, sampler=dict(type=Counting)))
    assert rows(runner) == [0, 1, 2, 0, 1, 2, 0, 1]


class Miscounted(torch.utils.data.BatchSampler):
    def __len__(self):
        return super().__len__() - 1


def test_a_batch_sampler_whose_length_is_wrong_is_reported():
    main = loader(batch_sampler=dict(type=Miscounted, drop_last=False))
    assert 'does not yield the 4 batches' in log_of(train(by_epoch(2), main))


def test_weighted_epochs_and_epoch_length():
    mix = dict(type='WeightedMix', weights=[1, 3], order='even')
    runner = train(by_epoch(1, sources=WEB, mix=mix))
    assert (runner.iter, order(runner).count('web')) == (5 + 3, 6)
    short = train(by_epoch(3, epoch_length=3))
    assert short.iter == 9
    assert sorted(rows(short)[:10]) == list(range(10))


@pytest.mark.parametrize(
    ('mix', 'windows'),
    [(ratio(2, 3), [4, 4, 4, 2]), (dict(type='WeightedMix'), [4, 1])],
)
def test_accumulation_counts_steps_and_finishes_the_last_window(mix, windows):
    optim = dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=4)
    start = {}
    keep = Do(before_train=lambda runner: start.update(net=copy.deepcopy(net(runner))))
    cfg = by_iter(5, sources=dict(web=source(6, 'web', noisy=False)), mix=mix)
    runner = train(cfg, loader(noisy=False), [keep], optim_wrapper=optim)

    model, steps = start['net'], iter(seen(runner))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for size in windows:
        for _, step in zip(range(size), steps):
            data = Rows(10, step.source, noisy=False)
            batch = torch.utils.data.default_collate([data[row] for row in step.rows])
            (model(**batch, mode='loss')['loss'] / size).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert next(steps, None) is None
    torch.testing.assert_close(
        net(runner).state_dict(), model.state_dict(), rtol=0, atol=0
    )


def test_a_window_holds_one_source_by_default():
    cfg = by_iter(40, sources=WEB, mix=dict(type='WeightedMix'))
    names = order(train(cfg, optim_wrapper=sgd(accumulative_counts=4)))
    assert {len(set(names[start : start + 4])) for start in range(0, 40, 4)} == {1}


def test_log_keys_under_ratio_mix():
    runner = train(by_iter(4, sources=WEB, mix=ratio(2, 2)))
    assert len(logged(runner, 'loss')) == 4
    assert len(logged(runner, 'loss/web')) == 2
    assert 'train/loss/main' not in runner.message_hub.log_scalars
    assert logged(runner, 'samples/web') == [8]
    assert logged(runner, 'passes/web') == [pytest.approx(4 / 3)]
    assert logged(runner, 'samples/main') == [8]


def test_log_keys_under_weighted_mix():
    runner = train(by_iter(10, sources=WEB, mix=dict(type='WeightedMix')))
    for name in ('main', 'web'):
        own = [
            loss for loss, n in zip(logged(runner, 'loss'), order(runner)) if n == name
        ]
        assert logged(runner, f'loss/{name}') == own


def test_counters_are_not_averaged_whatever_the_source_is_called():
    runner = train(by_iter(10, sources=dict(timelapse=source(6, 'timelapse'))))
    assert 'samples/timelapse: 20 ' in log_of(runner)


def test_start_up_table():
    runner = train(
        by_epoch(
            2, sources=dict(web=source(1200, 'web', batch_size=30)), mix=ratio(1, 3)
        )
    )
    lines = [line.split() for line in log_of(runner).splitlines()]
    assert ['main', '10', '2', '25.0%', '2.00'] in lines
    assert ['web', '1,200', '30', '75.0%', '0.75'] in lines


def test_source_key_reaches_the_model():
    runner = train(by_iter(1, sources=WEB, source_key='task'), **validation())
    assert net(runner).extras == [dict(task='main'), dict(task='web')]


def test_source_key_is_in_each_data_sample():
    samples = [dict(inputs=0, data_samples=BaseDataElement()) for _ in range(2)]
    batch = tag_batch(pseudo_collate(samples), 'task', 'web')
    assert [one.metainfo for one in batch['data_samples']] == [dict(task='web')] * 2
    batch = tag_batch([[0, 0], batch['data_samples']], 'task', ['a', 'b'])
    assert [one.task for one in batch[1]] == ['a', 'b']


@pytest.mark.parametrize(
    ('batch', 'message'), [(dict(task=1), 'would overwrite'), ([1, 2], 'has no place')]
)
def test_source_key_loses_nothing(batch, message):
    with pytest.raises(ConfigError, match=f"{message}.*'web'"):
        tag_batch(batch, 'task', 'web')


@MIXES.register_module()
class LastThenFirst(Mix):
    def choose(self, iteration, memory):
        return self.run.names[::-1][: 1 + iteration % 2], None


def test_a_users_own_mix_under_another_scope():
    cfg = by_iter(2, sources=WEB, mix=dict(type='LastThenFirst'))
    runner = make_runner(cfg, default_scope='some_toolbox')
    runner.train()
    assert order(runner) == ['web', 'web', 'main']
    assert '"mix" registry' not in log_of(runner)
