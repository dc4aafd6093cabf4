from pathlib import Path

import pytest
import torch
from mmengine.runner import Runner

from mmext_omni import CheckpointError
from tests.support.datasets import Buckets
from tests.support.resuming import (
    EVERY_ITER,
    MIXES,
    assert_resumes_exactly,
    demanding_run,
    final_state,
)
from tests.support.toys import (
    Do,
    by_epoch,
    by_iter,
    loader,
    log_of,
    logged,
    make_runner,
    order,
    rows,
    seen,
    source,
    train,
    weights,
)

WEB = dict(web=source(7, 'web', batch_size=3))
LOOPS = dict(epochs=by_epoch(3, epoch_length=3), iters=by_iter(9, val_interval=2))


@pytest.mark.parametrize('loop', LOOPS)
@pytest.mark.parametrize('mix', MIXES)
@pytest.mark.slow
def test_from_every_iteration(loop, mix):
    assert_resumes_exactly(dict(LOOPS[loop], sources=WEB, mix=MIXES[mix]))


@pytest.mark.parametrize('kind', ['CheckpointHook', 'OmniCheckpointHook'])
def test_from_every_epoch_of_a_run_that_stops_early(kind):
    whole = assert_resumes_exactly(
        by_epoch(30, sources=WEB), saver=dict(type=kind, by_epoch=True)
    )
    assert whole.epoch < 30
    assert logged(whole, 'lr')[-1] < 0.05


def test_with_a_random_seed_and_another_worker_count():
    workers = dict(main=loader(6, num_workers=2, persistent_workers=True))
    assert_resumes_exactly(by_iter(4, sources=WEB), seed=None, resumed_with=workers)


def test_the_cursor_is_what_was_consumed_and_not_what_was_read_ahead():
    main = loader(6, num_workers=2, persistent_workers=True, prefetch_factor=4)
    assert_resumes_exactly(
        by_epoch(2, sources=WEB), main=main, resumed_with=dict(main=loader(6))
    )


@pytest.mark.parametrize('mix', ['ratio', 'random'])
def test_with_accumulation(mix):
    assert_resumes_exactly(
        by_iter(11, val_interval=4, sources=WEB, mix=MIXES[mix]), accumulate=2
    )


@pytest.mark.parametrize(
    'sampler', ['DefaultSampler', 'InfiniteSampler', 'OmniSampler']
)
@pytest.mark.parametrize('batch_sampler', [None, dict(type=Buckets, drop_last=False)])
def test_with_any_sampler(sampler, batch_sampler):
    main = loader(5, sampler=dict(type=sampler), batch_sampler=batch_sampler)
    assert_resumes_exactly(by_iter(7), main)


def test_with_a_built_dataloader():
    def run(**options):
        main = Runner.build_dataloader(loader(), seed=4)
        return train(by_epoch(2), main, checkpoint=EVERY_ITER, **options)

    whole = run()
    assert weights(run(**after(whole, 7))) == weights(whole)


def after(runner, iteration):
    return dict(resume=True, load_from=f'{runner.work_dir}/iter_{iteration}.pth')


def test_twice_over():
    cfg = by_epoch(3, sources=WEB, mix=MIXES['even'])
    whole = demanding_run(cfg, seed=None)
    whole.train()
    once = demanding_run(cfg, seed=None, **after(whole, 2))
    once.train()
    twice = demanding_run(cfg, seed=None, **after(once, 8))
    twice.train()
    assert final_state(twice) == final_state(whole)


def first_run(cfg=None, main=None, **options):
    return train(
        cfg or by_epoch(2, sources=WEB), main, checkpoint=EVERY_ITER, **options
    )


def test_no_skipped_sample_is_loaded_and_the_epoch_begins_again():
    begun = []
    hook = Do(
        before_train_epoch=lambda runner: begun.append((runner.epoch, runner.iter))
    )
    resumed = train(by_epoch(2, sources=WEB), hooks=[hook], **after(first_run(), 7))
    assert resumed.train_dataloader.dataset.loads == 6
    assert begun == [(1, 7)]


def test_resume_called_by_hand():
    whole, runner = first_run(), make_runner(by_epoch(2, sources=WEB))
    runner.resume(after(whole, 3)['load_from'])
    runner.train()
    assert seen(runner) == seen(whole)[6:]


def test_load_from_ignores_the_cursor():
    whole = first_run()
    fresh = train(by_epoch(2, sources=WEB), load_from=after(whole, 7)['load_from'])
    assert seen(fresh) == seen(whole)


def test_changed_weights_and_sources_go_on_with_one_line():
    mix = dict(type='WeightedMix', weights=[1, 1])
    whole = first_run(by_iter(12, sources=WEB, mix=mix))
    changed = by_iter(
        12, sources=dict(new=source(4, 'new')), mix=dict(mix, weights=[3, 1])
    )
    resumed = train(changed, **after(whole, 4))
    (line,) = (text for text in log_of(resumed).splitlines() if 'Changed since' in text)
    assert "'web' was removed; source 'new' was added; the mix went from" in line
    done = order(whole)[:4].count('main')
    ours, theirs = seen(resumed, 'main'), seen(whole, 'main')[done:]
    assert ours[0] == theirs[0]
    assert resumed.iter == 12


@pytest.mark.parametrize(
    ('epochs', 'gamma', 'message'),
    [
        (3, 0.5, 'the run went from 10 to 15 iterations'),
        (2, 0.9, 'param_scheduler went from'),
    ],
)
def test_the_checkpoints_schedulers_win_if_they_are_chosen(epochs, gamma, message):
    def decay(gamma):
        return dict(type='ExponentialLR', gamma=gamma, by_epoch=False)

    whole = first_run(by_epoch(2), param_scheduler=decay(0.5))
    chosen = by_epoch(epochs, resume_schedule='checkpoint')
    resumed = train(chosen, param_scheduler=decay(gamma), **after(whole, 4))
    assert message in log_of(resumed)
    assert logged(resumed, 'lr')[:10] == logged(whole, 'lr')
    assert resumed.epoch == epochs
    same = train(by_epoch(2), param_scheduler=decay(0.5), **after(whole, 4))
    assert 'though since the checkpoint' not in log_of(same)


@pytest.mark.parametrize(
    ('web', 'message'),
    [
        (source(9, 'web', batch_size=3), "source 'web': its size went from 7 to 9"),
        (
            source(7, 'web', batch_size=1),
            "source 'web': its global batch went from 3 to 1",
        ),
    ],
)
def test_a_resized_source_is_refused_or_starts_a_new_pass(web, message):
    resume = after(first_run(), 1)
    with pytest.raises(CheckpointError, match=f'{message}.*strict_resume=False'):
        train(by_epoch(2, sources=dict(web=web)), **resume)
    lenient = train(by_epoch(2, sources=dict(web=web), strict_resume=False), **resume)
    size = web['dataset']['size']
    assert sorted(rows(lenient, 'web')[:size]) == list(range(size))
    assert 'starts a new pass' in log_of(lenient)


def test_another_epoch_length_is_refused_with_the_one_that_keeps_it():
    resume, mix = after(first_run(), 6), dict(type='WeightedMix')
    with pytest.raises(CheckpointError, match='now has 8. Set epoch_length=5'):
        train(by_epoch(2, sources=WEB, mix=mix), **resume)
    assert train(by_epoch(2, sources=WEB, mix=mix, epoch_length=5), **resume).iter == 10


@pytest.mark.parametrize(
    ('stock', 'ours', 'sampler'),
    [
        (dict(by_epoch=True, max_epochs=3), by_epoch(3), 'DefaultSampler'),
        (dict(by_epoch=False, max_iters=15), by_iter(15), 'InfiniteSampler'),
    ],
)
@pytest.mark.parametrize('iteration', [5, 7])
def test_from_a_stock_loops_checkpoint(stock, ours, sampler, iteration):
    main = loader(noisy=False, sampler=dict(type=sampler))
    whole = first_run(stock, main)
    resumed = train(ours, main, **after(whole, iteration))
    assert rows(resumed) == rows(whole)[2 * iteration :]
    assert weights(resumed) == weights(whole)


def test_a_stock_loop_reads_ours_and_passes_on_no_stale_cursor():
    stock = first_run(dict(by_epoch=False, max_iters=4), **after(first_run(), 2))
    resumed = train(by_epoch(2), **after(stock, 4))
    assert rows(resumed) == rows(train(by_epoch(2)))[8:]


def test_a_newer_format_is_refused():
    resume = after(first_run(), 2)
    checkpoint = torch.load(resume['load_from'], weights_only=False)
    checkpoint['message_hub']['runtime_info']['omni/train']['version'] = 99
    torch.save(checkpoint, resume['load_from'])
    with pytest.raises(CheckpointError, match='format version 99.*Upgrade'):
        train(by_epoch(2, sources=WEB), **resume)


def test_an_empty_work_dir_starts_afresh_and_says_so():
    runner = train(by_epoch(1), resume=True)
    assert runner.iter == 5
    assert 'starting afresh' in log_of(runner)


def test_never_a_silent_start_from_zero():
    work_dir = first_run().work_dir
    Path(work_dir, 'iter_10.pth').unlink()
    with pytest.raises(FileNotFoundError, match='iter_10.pth'):
        train(by_epoch(2, sources=WEB), work_dir=work_dir, resume=True)
    Path(work_dir, 'last_checkpoint').unlink()
    with pytest.raises(CheckpointError, match='holds checkpoints.*no last_checkpoint'):
        train(by_epoch(2, sources=WEB), work_dir=work_dir, resume=True)
