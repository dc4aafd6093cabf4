"""A checkpoint inside an accumulation window holds that window's gradients."""

import pytest
import torch
from mmengine.dist import barrier, is_main_process
from mmengine.optim import OptimWrapper, OptimWrapperDict

from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly, saved_state
from tests.support.toys import (
    CpuAmp,
    Net,
    at_iter,
    by_epoch,
    by_iter,
    log_of,
    needs_cpu_scaler,
    sgd,
    source,
    train,
    weights,
)

WEB = dict(web=source(12, 'web'))
EVERY_ITER = dict(type='CheckpointHook', by_epoch=False, interval=1)
ALTERNATING = dict(type='WeightedMix', order='even', hold=1)


def run(window=3, start=None, checkpoint=EVERY_ITER, wrapper=(), **options):
    if start is not None:
        options.update(resume=True, load_from=start)
    options.setdefault(
        'optim_wrapper', sgd(accumulative_counts=window, **dict(wrapper))
    )
    cfg = by_iter(7, sources=WEB, mix=ALTERNATING)
    return train(cfg, checkpoint=checkpoint, **options)


def test_an_epoch_that_ends_inside_a_window_resumes_exactly_and_without_a_warning():
    whole = assert_resumes_exactly(by_epoch(4), accumulate=4, saver=dict(by_epoch=True))
    assert 'window' not in log_of(whole)
    run(work_dir='whole')
    log = log_of(run(start='whole/iter_1.pth'))
    assert 'is lost' not in log and 'window' not in log


def test_saving_leaves_one_process_its_bits():
    assert weights(run()) == weights(run(checkpoint=None))


def test_only_a_checkpoint_that_needs_them_has_gradients():
    run(work_dir='whole')
    run(work_dir='bare', checkpoint=dict(EVERY_ITER, save_optimizer=False))
    has = {
        name: saved_state(f'{name}.pth')['gradients']['']['gradients'] is not None
        for name in ('whole/iter_2', 'whole/iter_3', 'whole/iter_7', 'bare/iter_2')
    }
    assert list(has.values()) == [True, False, False, False]


def with_a_head_for_each_source():
    """In a window of two, the first head is idle at the step that synchronises."""
    options = dict(
        model=dict(type='Net', heads=('main', 'web')), find_unused_parameters=True
    )
    whole, unsaved = (
        run(2, work_dir='whole', **options),
        run(2, checkpoint=None, **options),
    )
    torch.testing.assert_close(weights(whole), weights(unsaved))
    barrier()
    for iteration in (1, 3, 5):
        resumed = run(2, f'whole/iter_{iteration}.pth', **options)
        assert weights(resumed) == weights(whole)
    return weights(whole)


@pytest.mark.slow
def test_on_three_ranks_with_an_idle_head():
    first, *others = on_ranks(with_a_head_for_each_source, world_size=3)
    assert others == [first, first]


def saved_by_rank_0_alone():
    from mmext_omni.distributed import store as agreement

    agreement._JOIN_TIMEOUT = agreement._SHORT_TIMEOUT / 10

    def save(runner):
        if is_main_process():
            runner.save_checkpoint('.', 'alone.pth', by_epoch=False)

    runner = run(checkpoint=None, hooks=[at_iter(0, save)])
    assert weights(runner) == weights(run(checkpoint=None))
    return log_of(runner)


@pytest.mark.slow
def test_a_save_on_one_rank_does_not_hang():
    assert 'not every rank takes part' in on_ranks(saved_by_rank_0_alone)[0]


@needs_cpu_scaler
def test_scaled_gradients_stay_right_with_or_without_the_scaler():
    amp = dict(type=CpuAmp)
    whole = run(wrapper=amp, work_dir='whole')
    assert weights(run(wrapper=amp, start='whole/iter_2.pth')) == weights(whole)
    plain = run(start='whole/iter_2.pth')
    torch.testing.assert_close(weights(plain), weights(whole), atol=0.02, rtol=0)


def test_another_window_leaves_them_out_and_says_so():
    run(work_dir='whole')
    resumed = run(2, 'whole/iter_2.pth')
    assert 'no gradients that fit' in log_of(resumed)
    assert weights(resumed) != weights(run(3, 'whole/iter_2.pth'))


class TwoOptimizers(Net):
    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values():
            wrapper.update_params(self(**data, mode='loss')['loss'])
        return {}


def test_with_several_optimizers():
    def with_two(**options):
        torch.manual_seed(0)
        model = TwoOptimizers()
        wrappers = {
            name: OptimWrapper(torch.optim.SGD(part.parameters(), 0.1), window)
            for name, part, window in [('a', model.trunk, 2), ('b', model.heads, 2)]
        }
        return run(model=model, optim_wrapper=OptimWrapperDict(**wrappers), **options)

    whole = with_two(work_dir='whole')
    assert weights(with_two(start='whole/iter_3.pth')) == weights(whole)
