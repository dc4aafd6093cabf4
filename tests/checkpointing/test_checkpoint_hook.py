import itertools
import os
import resource
import signal
import sys
import time
from pathlib import Path

import pytest
from mmengine.dist import get_rank

from mmext_omni import CheckpointError, ConfigError, OmniCheckpointHook
from tests.support.processes import Ranks, children_of, is_running, on_ranks, wait_until
from tests.support.toys import (
    Do,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    log_of,
    make_runner,
    rows,
    sgd,
    source,
    train,
    validation,
    weights,
)
from tests.support.work_dirs import KEEP_ONE, files, latest

WEB = dict(web=source(6, 'web'))


@pytest.mark.parametrize(
    'settings',
    [
        dict(interval=1, max_keep_ckpts=2, save_best='error', rule='less'),
        dict(
            interval=3,
            by_epoch=False,
            max_keep_ckpts=1,
            save_best=['error', 'count'],
            rule='less',
        ),
        dict(interval=2, save_begin=1, filename_tmpl='model_{}.pth'),
    ],
)
def test_it_writes_the_same_files_as_the_stock_hook(settings):
    def written(kind):
        runner = train(
            dict(by_epoch=True, max_epochs=4),
            checkpoint=dict(type=kind, **settings),
            **validation(),
        )
        pointer = Path(runner.work_dir, 'last_checkpoint').read_text()
        return files(runner.work_dir), Path(pointer).name

    assert written('OmniCheckpointHook') == written('CheckpointHook')


def short_run(work_dir, kind='OmniCheckpointHook', **options):
    return train(
        by_epoch(2, sources=WEB),
        loader(4),
        checkpoint=dict(KEEP_ONE, type=kind),
        work_dir=work_dir,
        resume=True,
        **validation(),
        **options,
    )


def die_at_file_operation(number, work_dir, written, kind):
    operations = itertools.count()

    def audit(event, args):
        changes = event in ('os.rename', 'os.remove') or (
            event == 'open' and 'w' in str(args[1])
        )
        concerned = 'checkpoint' in str(args[:1]) or '.pth' in str(args[:1])
        if changes and concerned and next(operations) == number:
            if event == 'open':
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
                os.write(os.open(args[0], flags), written)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    short_run(work_dir, kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('written', 'kind'),
    [(b'', 'CheckpointHook'), (b'PK', 'OmniCheckpointHook')],
    ids=['empty', 'half'],
)
def test_sigkill_at_every_file_operation_of_every_save(written, kind):
    expected, had_checkpoint = weights(short_run('whole')), False
    for number in itertools.count():
        work_dir = f'killed{number}'
        (code,) = Ranks(
            die_at_file_operation, number, work_dir, written, kind, world_size=1
        ).exit_codes()
        if code == 0:
            break
        assert code == -signal.SIGKILL
        had_checkpoint |= Path(work_dir, 'last_checkpoint').exists()
        if had_checkpoint:
            assert latest(work_dir)['iter'] in (2, 4)
        assert weights(short_run(work_dir, kind)) == expected
    assert had_checkpoint
    assert number > 15


def test_a_run_killed_after_its_last_save_is_published_by_the_resume():
    saver = dict(type='OmniCheckpointHook', interval=1, published_keys='state_dict')
    options = dict(checkpoint=saver, work_dir='run', resume=True)
    whole = train(by_epoch(2), **options)
    (published,) = Path('run').glob('epoch_2-*.pth')
    published.unlink()
    train(by_epoch(2), **options)
    (published,) = Path('run').glob('epoch_2-*.pth')
    assert weights(train(by_epoch(0), load_from=str(published))) == weights(whole)


def fill_the_disk():
    def fill(runner):
        size = os.path.getsize('full/epoch_1.pth') // 2
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))

    try:
        short_run('full', hooks=[at_iter(3, fill)], log_level='ERROR')
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint():
    with pytest.raises(CheckpointError, match='cannot write .*epoch_2.pth.*intact'):
        on_ranks(fill_the_disk, world_size=1)
    assert files('full') == ['best_error_epoch_1.pth', 'epoch_1.pth', 'last_checkpoint']
    assert latest('full')['epoch'] == 1


def test_every_minutes_saves_at_window_ends_to_one_interim_file():
    listings = []
    saved = lambda: [name for name in files('run') if '.pth' in name]  # noqa: E731
    look = Do('LOWEST', after_train_iter=lambda runner: listings.append(saved()))
    saver = dict(type='OmniCheckpointHook', interval=1, every_minutes=1e-9)
    train(
        by_epoch(2),
        loader(8),
        [look],
        saver,
        work_dir='run',
        optim_wrapper=sgd(accumulative_counts=2),
    )
    assert listings[:6] == [
        [],
        ['iter_2.pth'],
        ['iter_2.pth'],
        ['iter_4.pth'],
        ['epoch_1.pth'],
        ['epoch_1.pth', 'iter_6.pth'],
    ]
    assert files('run') == ['epoch_1.pth', 'epoch_2.pth', 'last_checkpoint']
    slow = train(by_epoch(1), checkpoint=dict(saver, every_minutes=60))
    assert 'Saving checkpoint at 2 iterations' not in log_of(slow)


@pytest.mark.parametrize('stop', [6, 9])
def test_a_stock_epoch_loop_does_not_repeat_the_epoch_that_it_resumes(stop):
    def run(*hooks, **options):
        saver = dict(type='OmniCheckpointHook', every_minutes=1e-9)
        cfg = dict(by_epoch=True, max_epochs=3)
        return train(cfg, loader(noisy=False), hooks, saver, **options)

    with pytest.raises(ZeroDivisionError):
        fault = Do('LOWEST', after_train_iter=lambda runner: 1 / (runner.iter - stop))
        run(fault, work_dir='run')
    resumed = run(work_dir='run', resume=True, seed=None)
    assert resumed.iter == 15 and weights(resumed) == weights(run())


def test_a_stock_epoch_loop_skips_nothing_of_an_epoch_of_another_length():
    saver = dict(type='OmniCheckpointHook', by_epoch=False, interval=7)
    train(dict(by_epoch=True, max_epochs=2), checkpoint=saver, work_dir='run')
    start = dict(resume=True, load_from='run/iter_7.pth', checkpoint=saver)
    resumed = train(dict(by_epoch=True, max_epochs=2), loader(batch_size=5), **start)
    assert sorted(rows(resumed)) == list(range(10))


def test_every_minutes_must_be_positive():
    with pytest.raises(ConfigError, match='every_minutes must be a number above 0'):
        OmniCheckpointHook(every_minutes=0)


def preemptible_run(work_dir, loop, wait=False, start_method='fork'):
    def pause(runner):
        Path(f'paused{get_rank()}').touch()
        wait_until(Path('signalled').exists)
        time.sleep(0.3)  # for the workers to die, if they are going to

    workers = dict(num_workers=1, persistent_workers=True)
    runner = train(
        loop,
        loader(
            12,
            sampler=dict(type='InfiniteSampler'),
            multiprocessing_context=start_method,
            **workers,
        ),
        [at_iter(6, pause, 'before_train_iter')] if wait else [],
        dict(type='OmniCheckpointHook', by_epoch=False),
        work_dir=work_dir,
        resume=True,
        optim_wrapper=sgd(accumulative_counts=3),
        **validation(**workers),
    )
    return weights(runner)


OMNI = by_iter(20, val_interval=3, sources=WEB, mix=dict(type='WeightedMix'))
STOCK = dict(by_epoch=False, max_iters=20, val_interval=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('loop', 'world_size', 'send', 'number', 'start_method'),
    [
        (OMNI, 1, os.kill, signal.SIGUSR1, 'fork'),
        (OMNI, 1, os.killpg, signal.SIGTERM, 'fork'),
        (OMNI, 1, os.killpg, signal.SIGTERM, 'spawn'),
        (STOCK, 1, os.killpg, signal.SIGTERM, 'fork'),
        (OMNI, 2, os.kill, signal.SIGTERM, 'fork'),
        (OMNI, 2, os.killpg, signal.SIGUSR1, 'fork'),
    ],
)
def test_a_signal_saves_at_a_window_end_and_exits(
    loop, world_size, send, number, start_method
):
    run = Ranks(preemptible_run, 'run', loop, True, start_method, world_size=world_size)
    wait_until(lambda: len(list(Path().glob('paused*'))) == world_size)
    workers = [pid for rank in run.processes for pid in children_of(rank.pid)]
    assert len(workers) >= 2 * world_size
    send(run.processes[-1].pid, number)
    Path('signalled').touch()

    assert run.exit_codes() == [75] * world_size
    assert latest('run')['iter'] == (9 if world_size == 1 else 12)
    wait_until(lambda: not any(map(is_running, workers)))
    if loop is OMNI:
        resumed = on_ranks(preemptible_run, 'run', loop, world_size=world_size)
        assert resumed == on_ranks(
            preemptible_run, 'whole', loop, world_size=world_size
        )


def test_the_handlers_are_given_back_however_the_run_ends():
    before = signal.getsignal(signal.SIGTERM)
    runner = make_runner(
        by_epoch(),
        hooks=[at_iter(1, lambda _: 1 / 0)],
        checkpoint=dict(type='OmniCheckpointHook'),
    )
    with pytest.raises(ZeroDivisionError):
        runner.train()
    assert signal.getsignal(signal.SIGTERM) is before
