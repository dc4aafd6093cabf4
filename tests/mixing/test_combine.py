import copy
import weakref

import pytest
import torch
from mmengine.dataset import default_collate
from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from mmext_omni import ConfigError, Mix, RatioMix
from mmext_omni.compat.distributed import NO_SYNC_FORGETS_HEADS
from mmext_omni.utils.context import using_source
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toys import (
    CpuAmp,
    Do,
    Net,
    Rows,
    by_epoch,
    by_iter,
    loader,
    log_of,
    logged,
    make_runner,
    needs_cpu_scaler,
    needs_gpu,
    net,
    order,
    seen,
    sgd,
    source,
    train,
    weights,
)

WEB = dict(web=source(12, 'web', batch_size=4))
COMBINES = ['concat', 'tuple', 'dict', 'sum']


def joint(combine, **options):
    return dict(type='JointMix', combine=combine, **options)


def model_for(combine, **options):
    return dict(
        type='ManyBatchNet' if combine in ('tuple', 'dict') else 'Net', **options
    )


def test_concat_holds_each_quota_in_one_batch():
    runner = train(by_epoch(1, sources=WEB, mix=joint('concat'), source_key='task'))
    quota = ['main'] * 2 + ['web'] * 4
    assert [(step.source, step.origins) for step in seen(runner)] == [(None, quota)] * 5
    assert net(runner).extras[0] == dict(task=quota)
    assert logged(runner, 'samples/web') == [20]
    table = [line.split() for line in log_of(runner).splitlines()]
    assert ['web', '12', '4', '100.0%', '1.67'] in table


@pytest.mark.parametrize(
    ('combine', 'given'), [('tuple', (tuple, 2)), ('dict', (dict, ['main', 'web']))]
)
def test_the_model_gets_all_batches_at_once(combine, given):
    runner = train(
        by_iter(2, sources=WEB, mix=joint(combine)), model=model_for(combine)
    )
    assert net(runner).given == given
    assert [(step.source, step.origins[0]) for step in seen(runner)] == [
        (None, 'main'),
        (None, 'web'),
    ] * 2


@pytest.mark.parametrize(
    ('length', 'iterations'), [('main', 5), ('min', 3), ('max', 7)]
)
def test_length(length, iterations):
    sources = dict(WEB, long=source(14, 'long'))
    assert (
        train(by_epoch(1, sources=sources, mix=joint('sum', length=length))).iter
        == iterations
    )


def summed_run(optim_wrapper):
    """Returns the trained weights, and those of one backward pass over the sum."""
    start, syncs = [], []

    def count_sync(state, bucket):
        syncs.append(bucket.index())
        return allreduce_hook(state, bucket)

    def prepare(runner):
        start.append(copy.deepcopy(net(runner)))
        if runner.distributed:
            runner.model.register_comm_hook(None, count_sync)

    runner = train(
        by_iter(
            5,
            sources=dict(web=source(16, 'web', noisy=False)),
            mix=joint('sum', loss_weights=[1, 0.25]),
        ),
        loader(12, noisy=False),
        [Do(before_train=prepare)],
        model=dict(type='Net', heads=('main', 'web')),
        optim_wrapper=dict(
            optim_wrapper, accumulative_counts=2, clip_grad=dict(max_norm=0.5)
        ),
        find_unused_parameters=True,
    )
    return (
        start[0].cpu(),
        seen(runner),
        net(runner).cpu().state_dict(),
        len(syncs),
        runner,
    )


def assert_equals_one_backward(outcomes, **tolerance):
    model = outcomes[0][0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for window in ([0, 1], [2, 3], [4]):
        total = 0
        for _, steps, *_ in outcomes:
            for step in (
                steps[2 * iteration + part] for iteration in window for part in (0, 1)
            ):
                batch = default_collate(
                    [Rows(16, step.source, noisy=False)[row] for row in step.rows]
                )
                with using_source(step.source):
                    loss = model(**batch, mode='loss')['loss']
                total = total + loss * dict(main=1, web=0.25)[step.source]
        (total / len(window) / len(outcomes)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    for outcome in outcomes:
        torch.testing.assert_close(outcome[2], model.state_dict(), **tolerance)


def test_sum_equals_one_backward_pass_and_logs_the_weighted_sum():
    outcome = summed_run(sgd())
    assert_equals_one_backward([outcome])
    total, main, web = (
        logged(outcome[-1], key) for key in ('loss', 'loss/main', 'loss/web')
    )
    assert total == pytest.approx([a + 0.25 * b for a, b in zip(main, web)])


def summed_on_a_rank():
    return summed_run(sgd())[:-1]


@pytest.mark.slow
def test_sum_on_two_ranks_synchronises_once_an_optimizer_step():
    outcomes = on_ranks(summed_on_a_rank)
    assert_equals_one_backward(outcomes)
    # Old torch must reduce after each of the 10 backward passes to be right at all.
    syncs = 10 if NO_SYNC_FORGETS_HEADS else 3
    assert [outcome[3] for outcome in outcomes] == [syncs] * 2


@needs_cpu_scaler
def test_sum_under_mmengines_amp_wrapper_on_the_cpu():
    assert_equals_one_backward([summed_run(sgd(type=CpuAmp))], rtol=0, atol=2e-3)


@needs_gpu
def test_sum_under_amp():
    # At the default scale, the first step overflows and is skipped.
    wrapper = sgd(type='AmpOptimWrapper', loss_scale=dict(init_scale=128.0))
    assert_equals_one_backward([summed_run(wrapper)], rtol=0, atol=2e-3)


def test_sum_holds_one_sources_activations_at_a_time():
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    alive, at_each_forward = weakref.WeakSet(), []
    runner = make_runner(by_iter(2, sources=WEB, mix=joint('sum')))
    runner.model.register_forward_pre_hook(
        lambda *_: at_each_forward.append(len(alive))
    )
    runner.model.register_forward_hook(
        lambda *_: at_each_forward.append(len(alive) > 0)
    )
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        runner.train()
    assert at_each_forward == [0, True] * 4


def resume_everywhere(combine):
    cfg = by_epoch(2, epoch_length=2, sources=WEB, mix=joint(combine))
    whole = assert_resumes_exactly(cfg, model=model_for(combine, dropout=0.2))
    pooled = train(cfg, loader(6, num_workers=2), model=model_for(combine))
    return seen(pooled) == seen(whole), weights(whole)


@pytest.mark.slow
@pytest.mark.parametrize('world_size', [1, 2])
@pytest.mark.parametrize('combine', COMBINES)
def test_it_resumes_exactly_whatever_the_ranks_and_workers(combine, world_size):
    outcomes = on_ranks(resume_everywhere, combine, world_size=world_size)
    assert outcomes == [(True, outcomes[0][1])] * world_size


class SelfStepping(Net):
    def train_step(self, data, optim_wrapper):
        optim_wrapper.backward(self(**data, mode='loss')['loss'])


def two_optimizers():
    wrappers = {
        n: OptimWrapper(torch.optim.SGD(Net().parameters(), lr=1)) for n in 'ab'
    }
    return dict(optim_wrapper=OptimWrapperDict(**wrappers))


@pytest.mark.parametrize(
    ('mix', 'sources', 'options', 'message'),
    [
        (joint('cat'), WEB, {}, "Did you mean 'concat'"),
        (joint('sum', length='mean'), WEB, {}, "length cannot be 'mean'"),
        (
            joint('concat', loss_weights=[1, 1]),
            WEB,
            {},
            "loss_weights need combine='sum'",
        ),
        (joint('sum', loss_weights=dict(main=1)), WEB, {}, "no value for source 'web'"),
        (joint('concat'), dict(web=lambda: [0]), {}, "'web' collates its own batches"),
        (joint('sum'), WEB, two_optimizers(), 'needs one optimizer, but there are 2'),
        (
            joint('sum'),
            WEB,
            dict(model=dict(type=SelfStepping)),
            'this one calls backward',
        ),
    ],
)
def test_bad_settings(mix, sources, options, message):
    with pytest.raises(ConfigError, match=message):
        train(by_epoch(sources=sources, mix=mix), **options)


class Choosy(Mix):
    """A user's own mix: web twice in even iterations, and main and web in odd ones."""

    def __init__(self, combine, loss_weights=None):
        self.combine, self.loss_weights = combine, loss_weights

    def choose(self, iteration, memory):
        return ['main' if iteration % 2 else 'web', 'web'], None


class Everyone(Mix):
    combine = 'sum'

    def choose(self, iteration, memory):
        return self.run.names, None


def test_a_users_own_mix_sums_as_joint_mix_does():
    ours, theirs = (
        train(by_iter(3, sources=WEB, mix=mix))
        for mix in (dict(type=Everyone), joint('sum'))
    )
    assert order(ours) == ['main', 'web'] * 3
    assert weights(ours) == weights(theirs)


def test_a_sum_of_any_choice_is_one_step_weighted_by_name():
    mix = dict(type=Choosy, combine='sum', loss_weights=dict(main=1, web=0.25))
    steps = []
    runner = make_runner(by_iter(2, sources=WEB, mix=mix))

    def count_steps(runner):  # torch 2.1 drops an optimizer's hooks after a compile
        step = runner.optim_wrapper.step
        runner.optim_wrapper.step = lambda: (steps.append(len(seen(runner))), step())

    runner.register_hook(Do(before_train=count_steps))
    runner.train()
    assert (order(runner), steps) == (['web', 'web', 'main', 'web'], [2, 4])
    (main,), web = logged(runner, 'loss/main'), logged(runner, 'loss/web')
    assert logged(runner, 'loss') == pytest.approx([0.5 * web[0], main + 0.25 * web[1]])


@pytest.mark.parametrize(
    ('combine', 'message'),
    [('summ', "Did you mean 'sum'"), ('dict', 'holds one batch for each source')],
)
def test_a_users_own_mix_loses_no_batch(combine, message):
    with pytest.raises(ConfigError, match=message):
        train(by_iter(sources=WEB, mix=dict(type=Choosy, combine=combine)))


class WebFirst(RatioMix):
    def choose(self, iteration, memory):
        return ['web'], None


def test_a_subclass_that_chooses_does_not_inherit_its_parents_counts():
    runner = train(by_iter(4, sources=WEB, mix=dict(type=WebFirst)))
    assert '4 iterations, 4 steps' in log_of(runner)
    assert 'web 12 4 100.0% 1.33' in ' '.join(log_of(runner).split())
