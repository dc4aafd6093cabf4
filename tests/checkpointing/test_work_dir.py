"""A run reads, writes and deletes only what is its own."""

import errno
import fcntl
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.runner import Runner, find_latest_checkpoint

from mmext_omni import CheckpointError, ConfigError
from mmext_omni.cli.train import main
from tests.support import toys
from tests.support.configs import CONFIG, config_with
from tests.support.processes import Ranks, on_ranks, wait_until
from tests.support.toys import (
    at_iter,
    by_epoch,
    loader,
    log_of,
    train,
    validation,
    weights,
)
from tests.support.work_dirs import run

STOCK_LOOP = dict(by_epoch=True, max_epochs=1)


@pytest.mark.parametrize('kind', ['OmniCheckpointHook', 'CheckpointHook'])
@pytest.mark.parametrize('how', ['copied', 'moved'])
def test_a_copied_or_moved_work_dir_resumes_from_its_own_file(how, kind):
    run('a', 1, kind)
    (shutil.copytree if how == 'copied' else shutil.move)('a', 'b')
    if how == 'copied':
        run('a', 1, kind, seed=1)
    others = set(Path().glob('a/*.pth'))
    assert weights(run('b', 3, kind, resume=True)) == weights(run('whole', 3, kind))
    assert set(Path().glob('a/*.pth')) == others
    assert sorted(p.name for p in Path('b').glob('*.pth')) == sorted(
        p.name for p in Path('whole').glob('*.pth')
    )
    assert Path(find_latest_checkpoint('b')) == Path('b/epoch_3.pth').absolute()


def run_in(project, epochs, out_dir, **options):
    saver = dict(out_dir=f'{project}/{out_dir}') if out_dir else {}
    return run(f'{project}/run', epochs, saver=saver, **options)


def die_before_renaming(name, out_dir):
    def audit(event, args):
        if event == 'os.rename' and Path(args[1]).name == name:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    run_in('a', 3, out_dir)


@pytest.mark.parametrize('out_dir', [None, 'saves'])
@pytest.mark.parametrize('how', ['copied', 'moved'])
@pytest.mark.parametrize('before', ['epoch_2.pth', 'last_checkpoint'])
def test_so_does_one_that_was_killed_in_a_save(before, how, out_dir):
    killed = Ranks(die_before_renaming, before, out_dir, world_size=1)
    assert killed.exit_codes() == [-signal.SIGKILL]
    (shutil.copytree if how == 'copied' else shutil.move)('a', 'b')
    if how == 'copied':
        run_in('a', 3, out_dir, resume=True)
    resumed = run_in('b', 3, out_dir, resume=True)
    assert 'resumed epoch: 1,' in log_of(resumed)
    assert weights(resumed) == weights(run('whole', 3))


def test_a_resume_into_another_work_dir_deletes_nothing_in_the_first():
    run('a', 1)
    run('b', 3, resume=True, load_from='a/epoch_1.pth')
    assert [path.name for path in Path('a').glob('best*')] == ['best_error_epoch_1.pth']
    assert list(Path('b').glob('best*'))


@pytest.mark.parametrize('names', [{}, dict(filename_tmpl='model_{:03d}.pt')])
def test_checkpoints_in_out_dir_are_not_overwritten_when_the_work_dir_is_lost(names):
    run('a', 2, saver=dict(names, out_dir='safe'))
    shutil.rmtree('a')
    with pytest.raises(CheckpointError, match=r'safe/a holds checkpoints.*2\.pt'):
        run('a', 2, saver=dict(names, out_dir='safe'), resume=True)


def test_nor_under_a_stock_loop():
    saver = dict(type='OmniCheckpointHook', interval=1, out_dir='safe')
    train(STOCK_LOOP, checkpoint=saver, work_dir='a')
    shutil.rmtree('a')
    with pytest.raises(CheckpointError, match='safe/a holds checkpoints'):
        train(STOCK_LOOP, checkpoint=saver, work_dir='a', resume=True)


def test_a_lone_best_file_is_kept_when_the_run_starts_afresh():
    run('a', 1)
    Path('b').mkdir()
    best = Path(shutil.copy('a/best_error_epoch_1.pth', 'b')).read_bytes()
    run('b', 1, seed=1, resume=True)
    assert [path.read_bytes() for path in Path('b').glob('before_*/*.pth')] == [best]


@pytest.mark.parametrize('reused', [False, True])
def test_a_copy_goes_on_from_the_originals_out_dir_unless_that_was_reused(reused):
    saver = dict(out_dir='safe')
    run('a', 1, saver=saver)
    shutil.copytree('a', 'b')
    if reused:
        run('a', 1, saver=saver, seed=1)
        with pytest.raises(ConfigError, match='written again since.*--resume FILE'):
            run('b', 2, saver=saver, resume=True)
    else:
        assert weights(run('b', 2, saver=saver, resume=True)) == weights(run('c', 2))


def test_a_stock_loop_that_failed_does_not_lock_its_own_process_out():
    options = dict(checkpoint=dict(type='OmniCheckpointHook'), work_dir='a')
    failed = toys.make_runner(
        STOCK_LOOP, hooks=[at_iter(1, lambda _: 1 / 0)], **options
    )
    with pytest.raises(ZeroDivisionError):
        failed.train()
    try:
        assert train(STOCK_LOOP, **options).iter == 5
    finally:
        failed.call_hook('after_run')


def test_the_command_looks_in_out_dir_too(capsys):
    config = config_with(
        "default_hooks = dict(checkpoint=dict(type='CheckpointHook', out_dir='safe'))"
    )
    main([config, '--work-dir', 'a'])
    shutil.rmtree('a')
    with pytest.raises(SystemExit, match='2'):
        main([config, '--work-dir', 'a', '--resume'])
    assert 'safe/a holds checkpoints' in capsys.readouterr().err


def train_for_ever():
    back_up = at_iter(5, lambda _: shutil.copytree('a', 'backup'))
    stall = at_iter(6, lambda _: (Path('training').touch(), time.sleep(600)))
    workers = loader(num_workers=1, persistent_workers=True)
    run('a', 2, main=workers, hooks=[back_up, stall])


def second_job():
    with pytest.raises(
        ConfigError, match=r'another job \(process \d+ on .+\) is train'
    ):
        run('a', 2, resume=True)


@pytest.mark.slow
def test_a_second_job_is_refused_until_the_first_is_killed():
    first = Ranks(train_for_ever, world_size=1)
    wait_until(Path('training').exists)
    second_job()
    on_ranks(second_job)
    with pytest.raises(ConfigError, match='another job'):
        train(STOCK_LOOP, checkpoint=dict(type='OmniCheckpointHook'), work_dir='a')
    before = set(Path('a').iterdir())
    with pytest.raises(SystemExit, match='2'):
        main([CONFIG, '--work-dir', 'a'])
    assert set(Path('a').iterdir()) == before
    toys.make_runner(by_epoch(), work_dir='a', **validation()).val()
    os.kill(first.processes[0].pid, signal.SIGKILL)
    assert first.exit_codes() == [-signal.SIGKILL]
    assert weights(run('a', 2, resume=True)) == weights(run('whole', 2))


def test_a_file_system_without_locks_gets_a_warning(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, 'Function not implemented')

    monkeypatch.setattr(fcntl, 'flock', refuse)
    assert 'Cannot lock' in log_of(run('a', 1))


def test_an_unwritable_out_dir_is_found_at_the_start():
    Path('file').touch()
    with pytest.raises(ConfigError, match=r'cannot write checkpoints to file/a'):
        run('a', 1, saver=dict(out_dir='file'), hooks=[at_iter(0, lambda _: 1 / 0)])


def test_a_failed_delete_is_a_warning_and_is_tried_again(monkeypatch):
    def fail_once(path):
        monkeypatch.setattr(os, 'remove', remove)
        raise OSError(errno.EBUSY, 'Device or resource busy')

    remove = os.remove
    arm = at_iter(7, lambda _: monkeypatch.setattr(os, 'remove', fail_once))
    runner = run('a', 3, saver=dict(max_keep_ckpts=1), hooks=[arm])
    assert log_of(runner).count('Cannot delete') == 1
    assert [path.name for path in Path('a').glob('epoch*')] == ['epoch_3.pth']


def test_a_failed_save_is_a_fault_and_not_a_mistake():
    saver = "dict(type='OmniCheckpointHook', interval=1)"
    Path('a/epoch_1.pth/in_the_way').mkdir(parents=True)
    with pytest.raises(CheckpointError, match='cannot write'):
        main(
            [
                config_with(f'default_hooks = dict(checkpoint={saver})'),
                '--work-dir',
                'a',
            ]
        )


@pytest.mark.parametrize('kind', ['OmniCheckpointHook', 'CheckpointHook'])
def test_saves_do_not_format_the_config_again(kind, monkeypatch):
    def format_code(text, **options):
        calls.append(text)
        return text, False

    cfg, calls = Config.fromfile(CONFIG), []
    saver = dict(type=kind, interval=1, by_epoch=False)
    cfg.update(work_dir='a', default_hooks=dict(checkpoint=saver))
    runner = Runner.from_cfg(cfg)
    monkeypatch.setattr(toys.formatter, 'FormatCode', format_code)
    runner.register_hook(at_iter(1, lambda _: calls.clear()))
    runner.train()
    assert calls == [] and Path('a/iter_8.pth').exists()
    assert toys.formatter.FormatCode is format_code
